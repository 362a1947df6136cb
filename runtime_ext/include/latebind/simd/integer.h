// Integer division, powers and shifts with ATen's results. None traps: a divisor of 0 gives 0.
#pragma once

#include "latebind/simd/convert.h"

namespace lb {

template <class V>
LB_INLINE V trunc_div(V a, Like<V> b) {
  using detail::cast;
  static_assert(!kIsFloat<V>);
  if constexpr (!kIsVec<V>) {
    return b == 0 ? 0 : b == -1 ? -a : a / b;
  } else if constexpr (kSame<V, Vec<i32>>) {
    // f64 has bits enough that no quotient of two i32 rounds across an integer.
    const Mask special = (b == 0) | (b == -1);
    return select(special, a * b, cast<i32>(cast<f64>(a) / cast<f64>(select(special, V(1), b))));
  } else {
    if (detail::all_small(a) && detail::all_small(b)) return cast<i64>(trunc_div(cast<i32>(a), cast<i32>(b)));
    return detail::each_lane([](i64 x, i64 y) { return trunc_div(x, y); }, a, b);
  }
}

namespace detail {
template <class V>
LB_INLINE V integer_fmod(V a, V b) { return select(b != 0, a - trunc_div(a, b) * b, 0); }

// Whether a division that left `rest` rounded up.
template <class V>
LB_INLINE With<V, bool> rounded_up(V rest, V divisor) { return (rest != 0) & ((rest ^ divisor) < 0); }

template <class V>
LB_INLINE V integer_pow(V base, V exponent) {
  const V reciprocal = select(abs(base) == 1, select((exponent & 1) != 0, base, 1), 0);
  V result = 1;
  for (V rest = above(exponent, 0); any(rest != 0); rest = rest >> 1, base = base * base)
    result = select((rest & 1) != 0, result * base, result);
  return select(exponent < 0, reciprocal, result);
}

template <class V>
constexpr Lane<V> kLastBit = 8 * sizeof(Lane<V>) - 1;
}  // namespace detail

template <class V>
LB_INLINE V floor_div(V a, Like<V> b) {
  const V quotient = trunc_div(a, b);
  return select(detail::rounded_up<V>(a - quotient * b, b) & (b != 0), quotient - 1, quotient);
}

// Has the sign of the divisor, as in Python.
template <class V>
LB_INLINE V remainder(V a, Like<V> b) {
  const V rest = detail::integer_fmod(a, b);
  return select(detail::rounded_up(rest, b), rest + b, rest);
}

// A count that is negative or not less than the width shifts every bit out.
template <class V>
LB_INLINE V shift_left(V a, Like<V> count) {
  const V bounded = count & detail::kLastBit<V>;
  if constexpr (kIsVec<V>) LB_FOR_PARTS(V, a.parts[part] <<= bounded.parts[part]);
  else a <<= bounded;
  return select(count == bounded, a, 0);
}

template <class V>
LB_INLINE V shift_right(V a, Like<V> count) {
  const V bounded = select(count == (count & detail::kLastBit<V>), count, detail::kLastBit<V>);
  if constexpr (kIsVec<V>) LB_RETURN_PARTS(V, a.parts[part] >> bounded.parts[part]);
  else return a >> bounded;
}

}  // namespace lb
