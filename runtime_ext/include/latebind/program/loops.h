// What generated kernels use: rows and checked indices, with accumulators and threads.
#pragma once

#include "latebind/program/accumulators.h"
#include "latebind/program/sharing.h"
#include "latebind/simd/tile.h"

namespace lb {

// The end of a row. Where rows are short, this is most of the stores, and a masked one is slow on AMD.
template <class S>
LB_INLINE void store(S* p, Vec<Computed<S>> x, FirstLanes lanes) {
  constexpr int width = Vec<Computed<S>>::kPartLanes;
  if constexpr (sizeof(S) != 4) {
    store(p, x, Mask(lanes));
  } else if (width == kLanes || lanes.count <= width) {
    native::store_first<S>(p, x.parts[0], lanes.count);
  } else {
    native::store(p, x.parts[0]);
    native::store_first<S>(p + width, x.parts[kLanes / width - 1], lanes.count - width);
  }
}

// A whole row of four is one plain load, which a store just before it can forward to.
LB_INLINE Vec<f32> load(const f32* p, FirstLanes lanes) {
  if (!__builtin_constant_p(lanes.count) || lanes.count != 4) return load(p, Mask(lanes));
  Vec<f32> x(0);
  x.parts[0] = native::load_four(p);
  return x;
}

// How many steps of a loop ahead its gathered rows are asked for.
constexpr i64 kAhead = 12;

// Asks for the start of a row, after which the hardware follows it. `start` may be out of bounds.
template <class T>
LB_INLINE void prefetch(const T* p, i64 start, i64 length) {
  const char* row = reinterpret_cast<const char*>(uintptr_t(p) + uintptr_t(start) * sizeof(T));
  __builtin_prefetch(row);
  if (length * sizeof(T) > 64) __builtin_prefetch(row + 64);
  if (length * sizeof(T) > 128) __builtin_prefetch(row + 128), __builtin_prefetch(row + 192);
}

// Calls body(row, first, last) for the columns of each row that fall in a flat range.
template <class Body>
LB_INLINE void for_rows(i64 begin, i64 end, i64 width, Body body) {
  i64 row = begin / width, first = begin - row * width;
  for (i64 left = end - row * width; left > 0; left -= width, ++row, first = 0)
    body(row, first, lesser(left, width));
}

// Calls body(i, ahead), in order, for each i whose row_of(i) is in [low, high); `ahead` is a later one.
// Threads with different ranges can then scatter without atomics. Candidates are listed without a branch,
// which would mispredict.
template <class RowOf, class Body>
LB_INLINE void for_owned(i64 begin, i64 end, i64 low, i64 high, RowOf row_of, Body body) {
  constexpr i64 kBlock = 2048;
  i64 owned[kBlock];
  for (i64 first = begin; first < end; first += kBlock) {
    i64 count = 0;
    for (i64 i = first; i < lesser(end, first + kBlock); ++i) {
      owned[count] = i;
      count += uint64_t(row_of(i) - low) < uint64_t(high - low);
    }
    for (i64 n = 0; n < count; ++n) body(owned[n], owned[lesser(n + kAhead, count - 1)]);
  }
}

// Positions are not negative. A divisor is 0 only where the result goes unused.
LB_INLINE i64 quotient(i64 position, i64 divisor) { return uint64_t(position) / uint64_t(greater(divisor, 1)); }

LB_INLINE i64 modulo(i64 position, i64 divisor) { return position - quotient(position, divisor) * divisor; }

namespace detail {
// Below 2^50, (x + 0.5) / d is further from every integer than its rounding errors reach. Such numbers pass
// between i64 and f64 as the low bits of 2^52, since AVX2 has no instruction for that.
template <bool kRemainder>
LB_INLINE Vec<i64> divided(Vec<i64> position, i64 divisor) {
  if (__builtin_constant_p(divisor) && divisor > 0 && (divisor & (divisor - 1)) == 0)
    return kRemainder ? position & (divisor - 1) : position >> __builtin_ctzll(divisor);
  const f64 by = f64(greater(divisor, 1)), reciprocal = 1 / by;
  if (__builtin_expect(any((position & -(i64(1) << 50)) != 0), 0))
    return each_lane([=](i64 lane) { return kRemainder ? modulo(lane, divisor) : quotient(lane, divisor); }, position);
  const Vec<f64> x = reinterpret<f64>(position | bits_of(0x1p52)) - 0x1p52, whole = floor((x + 0.5) * reciprocal);
  return bits_of((kRemainder ? x - whole * by : whole) + 0x1p52) ^ bits_of(0x1p52);
}
}  // namespace detail

LB_INLINE Vec<i64> quotient(Vec<i64> position, i64 divisor) { return detail::divided<false>(position, divisor); }
LB_INLINE Vec<i64> modulo(Vec<i64> position, i64 divisor) { return detail::divided<true>(position, divisor); }

enum class Negative { kWraps, kFails };

// `format` shows the position and the size.
template <Negative kNegative>
LB_INLINE i64 checked_index(i64 position, i64 size, lb_status status, const char* format) {
  const i64 index = kNegative == Negative::kWraps ? position + (size & (position >> 63)) : position;
  if (__builtin_expect(uint64_t(index) >= uint64_t(size), 0))
    fail(status, format, (long long)position, (long long)size);
  return index;
}

template <Negative kNegative, class Lanes>
LB_INLINE Vec<i64> checked_index(Vec<i64> position, i64 size, Lanes lanes, lb_status status,
                                 const char* format) {
  const Vec<i64> index = kNegative == Negative::kWraps ? position + ((position >> 63) & size) : position;
  if (const uint32_t bad = to_bits(lanes & ((index | (size - 1 - index)) < 0)); __builtin_expect(bad, 0))
    fail(status, format, (long long)position[__builtin_ctz(bad)], (long long)size);
  return index;
}

// Room for a row that is loaded and stored in whole vectors.
LB_INLINE constexpr i64 padded(i64 length) { return ceil_div(length, 16) * 16; }

}  // namespace lb
