// Exact operations on scalars and vectors alike: signs, extremes, rounding, square roots and reductions.
#pragma once

#include "latebind/simd/vec.h"

namespace lb {

namespace detail {
template <class V>
constexpr auto kSignBit = Choose<sizeof(Lane<V>) == 4, i32, i64>(1ull << (8 * sizeof(Lane<V>) - 1));

// a if it is below (above) b, else b: what x86's minimum (maximum) instruction does.
template <class V>
LB_INLINE V below(V a, Like<V> b) {
  if constexpr (kIsVec<V>) LB_RETURN_PARTS(V, native::below<Lane<V>>(a.parts[part], b.parts[part]));
  else return a < b ? a : b;
}
template <class V>
LB_INLINE V above(V a, Like<V> b) {
  if constexpr (kIsVec<V>) LB_RETURN_PARTS(V, native::above<Lane<V>>(a.parts[part], b.parts[part]));
  else return a > b ? a : b;
}

template <class V>
LB_INLINE V keep_nan(V a, V otherwise) {
  if constexpr (!kIsFloat<V>) return otherwise;
  else if constexpr (!kIsVec<V>) return a != a ? a : otherwise;
  else LB_RETURN_PARTS(V, a.parts[part] != a.parts[part] ? a.parts[part] : otherwise.parts[part]);
}
}  // namespace detail

template <class V>
LB_INLINE With<V, bool> isnan(V x) { return x != x; }

template <class V>
LB_INLINE With<V, bool> signbit(V x) {
  if constexpr (kSame<Lane<V>, bool>) return false;
  else return bits_of(x) < 0;
}

template <class V>
LB_INLINE V abs(V x) {
  if constexpr (kSame<Lane<V>, bool>) return x;
  else if constexpr (kSame<V, f32>) return __builtin_fabsf(x);
  else if constexpr (kSame<V, f64>) return __builtin_fabs(x);
  else if constexpr (kIsFloat<V>) return reinterpret<Lane<V>>(bits_of(x) & ~detail::kSignBit<V>);
  else return detail::above(x, -x);
}

template <class V>
LB_INLINE V copysign(V magnitude, Like<V> sign) {
  return reinterpret<Lane<V>>(bits_of(abs(magnitude)) | (bits_of(sign) & detail::kSignBit<V>));
}

template <class V>
LB_INLINE V minimum(V a, Like<V> b) {
  if constexpr (kSame<Lane<V>, bool>) return a & b;
  else return detail::keep_nan(a, detail::below(a, b));
}

template <class V>
LB_INLINE V maximum(V a, Like<V> b) {
  if constexpr (kSame<Lane<V>, bool>) return a | b;
  else return detail::keep_nan(a, detail::above(a, b));
}

// a * b + c, rounded once.
template <class V>
LB_INLINE V fma(V a, Like<V> b, Like<V> c) {
  if constexpr (!kIsFloat<V>) return a * b + c;
  else if constexpr (kSame<V, f32>) return __builtin_fmaf(a, b, c);
  else if constexpr (kSame<V, f64>) return __builtin_fma(a, b, c);
  else LB_RETURN_PARTS(V, native::fma<Lane<V>>(a.parts[part], b.parts[part], c.parts[part]));
}

// fma where the hardware has it, else rounded twice.
template <class V>
LB_INLINE V mul_add(V a, Like<V> b, Like<V> c) {
  if constexpr (native::kHasFma) return fma(a, b, c);
  else return a * b + c;
}

#define LB_UNARY(name, builtin)                                           \
  template <class V>                                                      \
  LB_INLINE V name(V x) {                                                 \
    if constexpr (kSame<V, f32>) return builtin##f(x);                    \
    else if constexpr (kSame<V, f64>) return builtin(x);                  \
    else if constexpr (!kIsFloat<V>) return x;                            \
    else LB_RETURN_PARTS(V, native::name<Lane<V>>(x.parts[part]));        \
  }
LB_UNARY(floor, __builtin_floor)
LB_UNARY(ceil, __builtin_ceil)
LB_UNARY(trunc, __builtin_trunc)
LB_UNARY(round, __builtin_rint)  // halves go to even
#undef LB_UNARY

template <class V>
LB_INLINE V sqrt(V x) {
  static_assert(kIsFloat<V>);
  if constexpr (kSame<V, f32>) return __builtin_sqrtf(x);
  else if constexpr (kSame<V, f64>) return __builtin_sqrt(x);
  else LB_RETURN_PARTS(V, native::sqrt<Lane<V>>(x.parts[part]));
}

template <class V>
LB_INLINE V rsqrt(V x) { return V(1) / sqrt(x); }

namespace detail {
// Combines lanes pairwise, at halving distances, until the first holds the whole.
template <int Distance = kLanes / 2, class T, class Combine>
LB_INLINE T reduce(Vec<T> x, Combine combine) {
  constexpr int width = Vec<T>::kPartLanes;
  if constexpr (Distance == 0) {
    return x[0];
  } else {
    Vec<T> other;
    LB_FOR_PARTS(Vec<T>, other.parts[part] = native::swap_lanes<Distance % width>(
                             x.parts[part ^ (Distance / width)], native::UpTo<width>{}));
    return reduce<Distance / 2>(combine(x, other), combine);
  }
}
}  // namespace detail

template <class T>
LB_INLINE T reduce_sum(Vec<T> x) {
  if constexpr (kSame<T, bool>) return any(x);
  else return detail::reduce(x, [](Vec<T> a, Vec<T> b) LB_LAMBDA { return a + b; });
}

template <class T>
LB_INLINE T reduce_prod(Vec<T> x) {
  if constexpr (kSame<T, bool>) return all(x);
  else return detail::reduce(x, [](Vec<T> a, Vec<T> b) LB_LAMBDA { return a * b; });
}

template <class T>
LB_INLINE T reduce_max(Vec<T> x) {
  if constexpr (kSame<T, bool>) return any(x);
  else return detail::reduce(x, [](Vec<T> a, Vec<T> b) LB_LAMBDA { return maximum(a, b); });
}

template <class T>
LB_INLINE T reduce_min(Vec<T> x) {
  if constexpr (kSame<T, bool>) return all(x);
  else return detail::reduce(x, [](Vec<T> a, Vec<T> b) LB_LAMBDA { return minimum(a, b); });
}

}  // namespace lb
