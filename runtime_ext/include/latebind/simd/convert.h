// Conversions between the five computed types, and between those and the narrower storage types.
#pragma once

#include "latebind/simd/arithmetic.h"

namespace lb {

template <class S>
constexpr bool kIsHalf = kSame<S, f16> || kSame<S, bf16>;

// The type in which values stored as S are computed.
template <class S>
using Computed = Choose<kIsHalf<S>, f32, Choose<sizeof(S) < 4 && !kSame<S, bool>, i32, S>>;

namespace detail {
// C++'s own conversion between numbers, so a float must be in the range of an integer type.
template <class To, class V>
LB_INLINE With<V, To> cast(V x) {
  using From = Lane<V>;
  if constexpr (!kIsVec<V> || kSame<To, From>) return With<V, To>(x);
  else if constexpr (sizeof(To) == sizeof(From))
    LB_RETURN_PARTS(Vec<To>, __builtin_convertvector(x.parts[part], native::Register<To>));
  else if constexpr (sizeof(To) > sizeof(From))
    LB_RETURN_PARTS(Vec<To>, native::widen_half<To, From, part % 2>(x.parts[part / 2]));
  else LB_RETURN_PARTS(Vec<To>, native::narrow_pair<To, From>(x.parts[2 * part], x.parts[2 * part + 1]));
}

// Whether every lane lies in [-2^30, 2^30), where arithmetic in i32 gives what i64 would.
template <class T>
LB_INLINE bool all_small(Vec<T> x) { return all(((x + (1 << 30)) & -(T(1) << 31)) == 0); }

// AVX2 cannot convert between i64 and floats, but most values are small enough to pass through i32.
template <class V>
constexpr bool kPrefersI32 =
#if LB_AVX2
    kIsVec<V>;
#else
    false;
#endif
}  // namespace detail

// A NaN, or a float outside an integer type's range, becomes the type's lowest value, as on x86.
template <class To, class V>
LB_INLINE With<V, To> convert(V x) {
  using From = Lane<V>;
  using detail::cast;
  if constexpr (kSame<To, From>) {
    return x;
  } else if constexpr (kSame<To, bool>) {
    return x != From(0);
  } else if constexpr (kSame<V, Mask>) {
    return cast<To>(reinterpret<i32>(x) & 1);
  } else if constexpr (kIsFloat<V> && !kIsFloat<To>) {
    if constexpr (kSame<To, i64> && detail::kPrefersI32<V>) {
      if (all(abs(x) < From(0x1p31))) return cast<i64>(cast<i32>(x));
      return detail::each_lane([](From lane) { return convert<i64>(lane); }, x);
#if LB_AVX
    } else if constexpr (kSame<To, i64> && kSame<V, f32>) {
      return __builtin_ia32_cvttss2si64(native::Vector<f32, 4>{x});
#endif
    } else {
      constexpr From lowest = From(detail::kSignBit<To>);
      return cast<To>(select(abs(x) < -lowest, x, lowest));
    }
  } else if constexpr (kSame<From, i64> && kIsFloat<To> && detail::kPrefersI32<V>) {
    if (detail::all_small(x)) return cast<To>(cast<i32>(x));
    return detail::each_lane([](i64 lane) { return To(lane); }, x);
  } else {
    return cast<To>(x);
  }
}

namespace detail {
template <class I>
LB_INLINE With<I, f32> from_f16_bits(I bits) {
#if LB_F16_INSTRUCTIONS
  if constexpr (kIsVec<I>) {
    uint16_t halves[kLanes];
    native::store_low_bytes(halves, bits.parts[0]);
    LB_RETURN_PARTS(Vec<f32>, native::from_halves(native::load<uint16_t, kLanes>(halves)));
  }
#endif
  const I magnitude = bits & 0x7fff;
  const I normal = (magnitude << 13) + select(magnitude >= 0x7c00, I(224 << 23), 112 << 23);
  const I subnormal = bits_of(cast<f32>(magnitude) * 0x1p-24f);
  return reinterpret<f32>(select(magnitude < 0x400, subnormal, normal) | ((bits & 0x8000) << 16));
}

template <class V>
LB_INLINE With<V, i32> to_f16_bits(V x) {
  using I = With<V, i32>;
#if LB_F16_INSTRUCTIONS
  if constexpr (kIsVec<V>) LB_RETURN_PARTS(I, native::widen<i32, uint16_t>(native::to_halves(x.parts[part])));
#endif
  const I magnitude = bits_of(abs(x));
  const I normal = (magnitude - (112 << 23) + 0xfff + ((magnitude >> 13) & 1)) >> 13;
  const I subnormal = bits_of(abs(x) + 0.5f) - bits_of(0.5f);  // the addition rounds to multiples of 2^-24
  const I finite = select(abs(x) < 0x1p-14f, subnormal, below(normal, 0x7c00));
  return select(isnan(x), I(0x7e00), finite) | ((bits_of(x) >> 16) & 0x8000);
}

// The nearest bf16, in the upper half of each lane.
template <class V>
LB_INLINE With<V, i32> round_to_bf16(V x) {
  const With<V, i32> bits = bits_of(x);
  return select(x == x, bits + 0x7fff + ((bits >> 16) & 1), 0x7fc00000) & ~0xffff;
}

// The number type that holds the bits of an S in memory.
template <class S>
using Raw = Choose<kIsHalf<S>, uint16_t, Choose<kSame<S, bool>, u8, S>>;

// The type of a lane that holds a Raw<S>.
template <class S>
using Widened = Choose<sizeof(S) < 4, i32, S>;

template <class S, class V>
LB_INLINE With<V, Computed<S>> decode(V raw) {
  if constexpr (kSame<S, bool>) return raw > 0;
  else if constexpr (kSame<S, f16>) return from_f16_bits(raw);
  else if constexpr (kSame<S, bf16>) return reinterpret<f32>(raw << 16);
  else return raw;
}

// Only the low sizeof(S) bytes of each lane of the result count.
template <class S, class V>
LB_INLINE With<V, Widened<S>> encode(V x) {
  if constexpr (kSame<S, bool>) return convert<i32>(x);
  else if constexpr (kSame<S, f16>) return to_f16_bits(x);
  else if constexpr (kSame<S, bf16>) return round_to_bf16(x) >> 16;
  else return x;
}
}  // namespace detail

// The value that storing x as an S and loading it again would give.
template <class S, class V>
LB_INLINE V narrow(V x) {
  static_assert(kSame<Lane<V>, Computed<S>>);
#if LB_F16_INSTRUCTIONS
  if constexpr (kSame<S, f16> && kIsVec<V>)
    LB_RETURN_PARTS(V, native::from_halves(native::to_halves(x.parts[part])));
#endif
  if constexpr (kSame<S, f16>) return detail::from_f16_bits(detail::to_f16_bits(x));
  else if constexpr (kSame<S, bf16>) return reinterpret<f32>(detail::round_to_bf16(x));
  else if constexpr (kSame<S, u8>) return x & 0xff;
  else if constexpr (kSame<S, i8>) return (x << 24) >> 24;
  else if constexpr (kSame<S, i16>) return (x << 16) >> 16;
  else return x;
}

}  // namespace lb
