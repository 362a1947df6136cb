// The running results of reductions.
#pragma once

#include "latebind/simd/simd.h"

namespace lb {

// Accumulators of a scalar or, lane by lane, of a Vec. across() combines the lanes.

template <class V>
struct Sum {
  V sum = Lane<V>(0);
  LB_INLINE void add(V x) { sum += x; }
  LB_INLINE void add(V x, AllLanes) { add(x); }
  LB_INLINE void add(V x, Mask lanes) { add(select(lanes, x, Lane<V>(0))); }
  LB_INLINE V total() const { return sum; }
  LB_INLINE Lane<V> across() const { return reduce_sum(sum); }
};

// Two sums that take turns, so that an addition need not wait for the one before it.
template <class V>
struct InterleavedSum {
  V next = Lane<V>(0), last = Lane<V>(0);
  LB_INLINE void add(V x, AllLanes) {
    const V sum = next + x;
    next = last, last = sum;
  }
  LB_INLINE void add(V x, Mask lanes) { add(select(lanes, x, Lane<V>(0)), AllLanes{}); }
  LB_INLINE Lane<V> across() const { return reduce_sum(next + last); }
};

// A sum of ones.
struct Count {
  i64 count = 0;
  template <class Lanes>
  LB_INLINE void add(Vec<i64>, Lanes lanes) { count += __builtin_popcount(to_bits(lanes)); }
  LB_INLINE i64 across() const { return count; }
};

// Sums in four levels, so that its error grows slowly with the number of terms, as eager's does.
template <class V>
struct LongSum {
  V recent = Lane<V>(0), old = Lane<V>(0), older = Lane<V>(0), oldest = Lane<V>(0);
  uint32_t count = 0;
  LB_INLINE void add(V x) {
    recent += x;
    if (__builtin_expect(++count % 16 != 0, 1)) return;
    old += recent, recent = Lane<V>(0);
    if (count % 256 == 0) older += old, old = Lane<V>(0);
    if (count % 4096 == 0) oldest += older, older = Lane<V>(0);
  }
  LB_INLINE void add(V x, AllLanes) { add(x); }
  LB_INLINE void add(V x, Mask lanes) { add(select(lanes, x, Lane<V>(0))); }
  LB_INLINE V total() const { return recent + old + older + oldest; }
  LB_INLINE Lane<V> across() const { return reduce_sum(total()); }
};

template <class V>
struct Product {
  V product = Lane<V>(1);
  LB_INLINE void add(V x) {
    if constexpr (kSame<V, bool>) product &= x;
    else product = product * x;
  }
  LB_INLINE void add(V x, AllLanes) { add(x); }
  LB_INLINE void add(V x, Mask lanes) { add(select(lanes, x, Lane<V>(1))); }
  LB_INLINE V total() const { return product; }
  LB_INLINE Lane<V> across() const { return reduce_prod(product); }
};

template <class V, bool kGreatest>
struct Extreme {
  using T = Lane<V>;
  static constexpr T identity() {
    if constexpr (kSame<T, bool>) return !kGreatest;
    else if constexpr (kIsFloat<T>) return kGreatest ? -T(__builtin_inf()) : T(__builtin_inf());
    else if constexpr (kSame<T, i32>) return kGreatest ? INT32_MIN : INT32_MAX;
    else return kGreatest ? INT64_MIN : INT64_MAX;
  }
  V best = identity();
  LB_INLINE void add(V x) { best = kGreatest ? maximum(best, x) : minimum(best, x); }
  LB_INLINE void add(V x, AllLanes) { add(x); }
  LB_INLINE void add(V x, Mask lanes) { add(select(lanes, x, identity())); }
  LB_INLINE V total() const { return best; }
  LB_INLINE T across() const {
    if constexpr (kSame<T, bool>) return kGreatest ? any(best) : all(best);
    else return kGreatest ? reduce_max(best) : reduce_min(best);
  }
};

template <class V>
using Maximum = Extreme<V, true>;
template <class V>
using Minimum = Extreme<V, false>;

// One accumulator for each vector of the columns [first, last), of which there are at most kColumns.
template <class Accumulator, i64 kColumns>
class Columns {
 public:
  LB_INLINE Columns(i64 first, i64 last) : first_(first) {
    for (i64 column = first; column < last; column += kLanes) at(column) = Accumulator();
  }
  template <class V>
  LB_INLINE void add(i64 column, V x) { at(column).add(x); }
  LB_INLINE void end_row() {}
  LB_INLINE auto total(i64 column) { return at(column).total(); }
  LB_INLINE Accumulator& at(i64 column) { return vectors_[uint64_t(column - first_) / kLanes]; }

 private:
  i64 first_;
  union { Accumulator vectors_[ceil_div(kColumns, kLanes)]; };  // A union leaves the unused ones unset.
};

// Rows go into plain sums, which are passed on to the long ones every few rows.
template <class V, i64 kColumns>
class Columns<LongSum<V>, kColumns> {
 public:
  LB_INLINE Columns(i64 first, i64 last) : recent_(first, last), old_(first, last), first_(first), last_(last) {}
  LB_INLINE void add(i64 column, V x) { recent_.add(column, x); }
  LB_INLINE void end_row() {
    if (__builtin_expect(++rows_ % 16 != 0, 1)) return;
    for (i64 column = first_; column < last_; column += kLanes) {
      old_.add(column, recent_.total(column));
      recent_.at(column) = Sum<V>();
    }
  }
  LB_INLINE V total(i64 column) { return recent_.total(column) + old_.total(column); }

 private:
  struct Cascade : LongSum<V> {};
  Columns<Sum<V>, kColumns> recent_;
  Columns<Cascade, kColumns> old_;
  i64 first_, last_;
  uint32_t rows_ = 0;
};

}  // namespace lb
