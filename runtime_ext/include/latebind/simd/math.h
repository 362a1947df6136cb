// Elementary functions of scalars and Vecs. The common f32 ones are polynomials, which
// tests/runtime/fit_polynomials.py fits; the others, and all of f64, call libm for each lane.
#pragma once

#include "latebind/simd/simd.h"

namespace lb {
namespace detail {

constexpr f32 kInfinity = __builtin_inff(), kNan = __builtin_nanf("");
constexpr f64 kLn2 = 0.6931471805599453, kLog2E = 1.4426950408889634, kLog10E = 0.4342944819032518;
constexpr f64 kPi = 3.141592653589793;

// Adding this rounds a small number to an integer, and leaves that integer in the low bits of the sum.
template <class V>
constexpr Lane<V> kShifter = sizeof(Lane<V>) == 4 ? 0x1.8p23 : 0x1.8p52;

// Whether every lane's magnitude is below `limit`. That of a NaN is not.
template <class V>
LB_INLINE bool all_smaller(V x, f32 limit) { return all_below(bits_of(abs(x)), bits_of(limit)); }

// A constant as high + low, where `high` has so few bits that multiplying it by an exponent is exact.
struct Split {
  f32 high, low;
  constexpr Split(f64 value) : high(f32(i64(value * 0x1p15)) * 0x1p-15f), low(f32(value - high)) {}
};

// Horner's rule in x^2 on pairs of terms, which halves the chain of operations that wait for each other.
template <class V, class... Rest>
LB_INLINE V in_pairs(V x, V square, Lane<V> even, Lane<V> odd, Rest... rest) {
  const V pair = mul_add(x, odd, even);
  if constexpr (sizeof...(rest) == 0) return pair;
  else if constexpr (sizeof...(rest) == 1) return mul_add(square, V(rest...), pair);
  else return mul_add(in_pairs(x, square, rest...), square, pair);
}

// Coefficients come lowest power first. In f32 the first is added on its own, for less rounding error.
template <class V, class... Rest>
LB_INLINE V polynomial(V x, Lane<V> first, Lane<V> second, Rest... rest) {
  if constexpr (sizeof(Lane<V>) == 8) return in_pairs(x, x * x, first, second, rest...);
  else return mul_add(in_pairs(x, x * x, second, rest...), x, first);
}

// x = n ln 2 + r. Returns e^r - 1.
template <class V>
LB_INLINE V reduced_expm1(V x, With<V, i32>& n) {
  constexpr Split ln2(kLn2);
  const V shifted = mul_add(x, f32(kLog2E), kShifter<V>), whole = shifted - kShifter<V>;
  n = bits_of(shifted) - bits_of(kShifter<V>);
  const V r = mul_add(whole, -ln2.low, mul_add(whole, -ln2.high, x));
  return mul_add(r * r, polynomial(r, 0.49999997f, 0.16666546f, 0.041667435f, 0.008366277f, 0.0013870726f),
                 r);
}

// x = n + r. Returns 2^r.
template <class V>
LB_INLINE V reduced_exp2(V x, With<V, i32>& n) {
  const V shifted = x + kShifter<V>, r = x - (shifted - kShifter<V>);
  n = bits_of(shifted) - bits_of(kShifter<V>);
  return polynomial(r, 1.f, 0.6931472f, 0.24022648f, 0.0555036f, 0.009618506f, 0.0013390806f, 0.00015326461f);
}

template <class I>
LB_INLINE With<I, f32> power_of_two(I n) { return reinterpret<f32>((n + 127) << 23); }

// x 2^n, in two steps so that it can overflow or become subnormal.
template <class V>
LB_INLINE V scale(V x, With<V, i32> n) { return x * power_of_two(n >> 1) * power_of_two(n - (n >> 1)); }

// Lanes that give 0 are set aside first, because underflow is slow on many processors.
template <class V>
LB_INLINE V exp_f32(V x) {
  With<V, i32> n;
  if (__builtin_expect(all_smaller(x, 86.f), 1)) {  // The result is normal, so scaling only adds to its exponent.
    const V fraction = reduced_expm1(x, n) + 1.f;
    return reinterpret<f32>(bits_of(fraction) + (n << 23));
  }
  const auto vanishes = x < -104.f;
  const V fraction = reduced_expm1(select(vanishes, V(0), below(V(89), x)), n) + 1.f;
  return select(vanishes, V(0), scale(fraction, n));
}

template <class V>
LB_INLINE V exp2_f32(V x) {
  const auto vanishes = x < -151.f;
  With<V, i32> n;
  const V fraction = reduced_exp2(select(vanishes, V(0), below(V(129), x)), n);
  return select(vanishes, V(0), scale(fraction, n));
}

template <class V>
LB_INLINE V expm1_f32(V x) {
  With<V, i32> n;
  const V fraction = reduced_expm1(above(V(-20), below(V(89), x)), n);
  const V half = power_of_two(n - 1);  // 2^n itself may overflow where the result does not
  return select(abs(x) < 0x1p-25f, x, mul_add(half, fraction, half - 0.5f) * 2.f);
}

template <class V>
LB_INLINE V tanh_f32(V x) {
  With<V, i32> n;
  const V fraction = reduced_expm1(below(V(10), abs(x)) * 2.f, n), power = power_of_two(n);
  const V grown = mul_add(power, fraction, power - 1.f);
  return copysign(grown / (grown + 2.f), x);
}

template <class V>
LB_INLINE V erf_f32(V x) {
  const V size = below(V(4), abs(x));
  const V near = polynomial(size * size, 0.12837915f, -0.37612504f, 0.112819076f, -0.02676947f, 0.0049967575f,
                            -0.00060061767f);
  const V log2_erfc = polynomial(size - 0.875f, -2.2113981f, -3.506073f, -1.1923655f, -0.06797213f,
                                 0.016833717f, -0.0034334513f, 0.00041761357f);
  With<V, i32> n;
  const V fraction = reduced_exp2(log2_erfc, n);
  const V far = mul_add(-fraction, power_of_two(n), 1.f);
  return copysign(select(size > 0.875f, far, mul_add(size, near, size)), x);
}

// A positive, normal x = 2^exponent (1 + f), with 1 + f between the square roots of 1/2 and 2. Returns f.
template <class V>
LB_INLINE V split_normal(V x, V& exponent) {
  constexpr i32 root_half = __builtin_bit_cast(i32, 0.70710678f);
  const auto offset = bits_of(x) - root_half;
  exponent = cast<f32>(offset >> 23);
  return reinterpret<f32>((offset & 0x7fffff) + root_half) - 1.f;
}

template <class V>
LB_INLINE V split_exponent(V x, V& exponent) {
  const auto subnormal = x < 0x1p-126f;
  const V f = split_normal(select(subnormal, x * 0x1p23f, x), exponent);
  exponent = exponent - select(subnormal, V(23), 0);
  return f;
}

// log(1 + f) - f.
template <class V>
LB_INLINE V log_tail(V f) {
  return f * f * polynomial(f, -0.5f, 0.3333333f, -0.25000823f, 0.2000125f, -0.16623317f, 0.14201264f,
                            -0.1316015f, 0.12764874f, -0.076385185f);
}

template <class V>
LB_INLINE V with_log_limits(V x, V logarithm) {
  return select(x > 0.f, select(x == kInfinity, x, logarithm), select(x == 0.f, V(-kInfinity), kNan));
}

// log(x) + correction, for a small correction.
template <class V>
LB_INLINE V log_f32(V x, V correction = -0.f) {
  constexpr Split ln2(kLn2);
  V exponent;
  const auto joined = [&](V f) LB_LAMBDA {
    return mul_add(exponent, ln2.high, f + mul_add(exponent, ln2.low, log_tail(f) + correction));
  };
  const i32 least = bits_of(0x1p-126f);
  const bool are_normal = all_below(bits_of(x) - least, bits_of(kInfinity) - least);
  if (__builtin_expect(are_normal, 1)) return joined(split_normal(x, exponent));
  return with_log_limits(x, joined(split_exponent(x, exponent)));
}

template <class V>
LB_INLINE V log1p_f32(V x) {
  const V sum = x + 1.f;
  return select(x == 0.f, x, log_f32(sum, (x - (sum - 1.f)) / sum));
}

template <int Base, class V>
LB_INLINE V log_to_base(V x) {
  constexpr f64 per_e = Base == 2 ? kLog2E : kLog10E;
  constexpr Split per_two(Base == 2 ? 1 : kLn2 * kLog10E);
  V exponent;
  const V f = split_exponent(x, exponent);
  V small = mul_add(f, f32(per_e - f32(per_e)), log_tail(f) * f32(per_e));
  if constexpr (Base != 2) small = mul_add(exponent, per_two.low, small);
  return with_log_limits(x, mul_add(exponent, per_two.high, mul_add(f, f32(per_e), small)));
}

template <class V> LB_INLINE V log2_f32(V x) { return log_to_base<2>(x); }
template <class V> LB_INLINE V log10_f32(V x) { return log_to_base<10>(x); }

// Works in f64, where one polynomial covers half a period and the reduction needs only two parts of pi.
template <bool Cosine, class V>
LB_INLINE V sine_wave(V x) {
  using D = With<V, f64>;
  constexpr f64 pi_high = f64(i64(kPi * 0x1p30)) * 0x1p-30, pi_low = (kPi - pi_high) + 1.2246467991473532e-16;
  const D wide = cast<f64>(x);
  const D shifted = Cosine ? mul_add(wide, 1 / kPi, 0.5) + kShifter<D> : mul_add(wide, 1 / kPi, kShifter<D>);
  const D turns = Cosine ? shifted - kShifter<D> - 0.5 : shifted - kShifter<D>;
  const D r = mul_add(turns, -pi_low, mul_add(turns, -pi_high, wide));
  const D sine = r * polynomial(r * r, 1., -0.16666666631802707, 0.008333331326443176,
                                -0.00019840894470599305, 2.752663688152286e-06, -2.3909552696539303e-08);
  const V result = cast<f32>(reinterpret<f64>(bits_of(sine) ^ (bits_of(shifted) << 63)));
  if (__builtin_expect(all_smaller(x, 0x1p20f), 1)) return result;
  const auto from_libm = [](f32 lane) { return Cosine ? __builtin_cosf(lane) : __builtin_sinf(lane); };
  return select(abs(x) > 0x1p20f, lanewise(from_libm, x), result);
}

template <class V> LB_INLINE V sin_f32(V x) { return sine_wave<false>(x); }
template <class V> LB_INLINE V cos_f32(V x) { return sine_wave<true>(x); }

// 2^(y log2 |x|) in f64, so that a power which f32 can hold comes out exactly.
template <class V>
LB_INLINE V pow_f32(V x, V y) {
  using D = With<V, f64>;
  const V size = abs(x);
  V exponent;
  const D f = cast<f64>(split_exponent(size, exponent)), ratio = f / (f + 2.);
  const D series = polynomial(ratio * ratio, 2.8853900817922025, 0.9617966722418902, 0.577083735725073,
                              0.41166518780114136, 0.3408540797637167);
  const D logarithm = mul_add(ratio, series, cast<f64>(with_log_limits(size, exponent)));
  const D power = above(D(-160), below(D(160), logarithm * cast<f64>(y)));
  const D shifted = power + kShifter<D>, r = power - (shifted - kShifter<D>);
  const D fraction = polynomial(r, 1., 0.693147180704532, 0.24022651066561596, 0.055504103659917745,
                                0.009618038132003457, 0.0013333935055357756, 0.00015466756332527978,
                                1.5196156588717651e-05);
  V result = cast<f32>(fraction * reinterpret<f64>((bits_of(shifted) + 1023) << 52));
  result = select((y == 0.f) | (size == 1.f), V(1), result);
  const auto whole = trunc(y) == y;
  result = select(whole & (trunc(y * 0.5f) * 2.f != y), copysign(result, x), result);
  return select((x < 0.f) & (x > -kInfinity) & !whole, V(kNan), result);
}

}  // namespace detail

#define LB_POLYNOMIAL(name)                                                 \
  template <class V>                                                        \
  LB_INLINE V name(V x) {                                                   \
    static_assert(kIsFloat<V>);                                             \
    if constexpr (kSame<Lane<V>, f32>) return detail::name##_f32(x);        \
    else return detail::lanewise([](f64 a) { return __builtin_##name(a); }, x); \
  }
LB_POLYNOMIAL(exp) LB_POLYNOMIAL(exp2) LB_POLYNOMIAL(expm1)
LB_POLYNOMIAL(log) LB_POLYNOMIAL(log2) LB_POLYNOMIAL(log10) LB_POLYNOMIAL(log1p)
LB_POLYNOMIAL(sin) LB_POLYNOMIAL(cos) LB_POLYNOMIAL(tanh) LB_POLYNOMIAL(erf)
#undef LB_POLYNOMIAL

#define LB_LIBM(name, ...)                                                        \
  static_assert(kIsFloat<V>);                                                     \
  return detail::lanewise([](auto... lane) {                                      \
    if constexpr (kSame<Lane<V>, f32>) return __builtin_##name##f(lane...);       \
    else return __builtin_##name(lane...);                                        \
  }, __VA_ARGS__)
#define LB_UNARY(name) template <class V> LB_INLINE V name(V x) { LB_LIBM(name, x); }
#define LB_BINARY(name) template <class V> LB_INLINE V name(V a, Like<V> b) { LB_LIBM(name, a, b); }
LB_UNARY(tan) LB_UNARY(asin) LB_UNARY(acos) LB_UNARY(atan) LB_UNARY(erfc) LB_UNARY(lgamma)
LB_UNARY(sinh) LB_UNARY(cosh) LB_UNARY(asinh) LB_UNARY(acosh) LB_UNARY(atanh)
LB_BINARY(atan2) LB_BINARY(nextafter)

// In f64, the squares of f32 neither overflow nor vanish. An infinity wins over a NaN.
template <class V>
LB_INLINE V hypot(V a, Like<V> b) {
  if constexpr (kSame<Lane<V>, f32>) {
    const auto x = detail::cast<f64>(a), y = detail::cast<f64>(b);
    const With<V, bool> is_infinite = (abs(a) == detail::kInfinity) | (abs(b) == detail::kInfinity);
    return select(is_infinite, V(detail::kInfinity), detail::cast<f32>(sqrt(x * x + y * y)));
  } else {
    LB_LIBM(hypot, a, b);
  }
}

// Eager's formula, which gives 0 where exp(-x) overflows.
template <class V>
LB_INLINE V sigmoid(V x) { return V(1) / (V(1) + exp(-x)); }

template <class V>
LB_INLINE V pow(V base, Like<V> exponent) {
  if constexpr (!kIsFloat<V>) return detail::integer_pow(base, exponent);
  else if constexpr (kSame<Lane<V>, f32>) return detail::pow_f32(base, exponent);
  else { LB_LIBM(pow, base, exponent); }
}

// Has the sign of the dividend, as in C.
template <class V>
LB_INLINE V fmod(V a, Like<V> b) {
  if constexpr (!kIsFloat<V>) return detail::integer_fmod(a, b);
  else { LB_LIBM(fmod, a, b); }
}
#undef LB_BINARY
#undef LB_UNARY
#undef LB_LIBM

}  // namespace lb
