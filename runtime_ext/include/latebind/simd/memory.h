// Loads and stores of every storage type. Inactive lanes touch no memory, and load as 0.
#pragma once

#include "latebind/simd/convert.h"

namespace lb {

namespace detail {
template <class S>
LB_INLINE const Raw<S>* raw(const S* p) { return reinterpret_cast<const Raw<S>*>(p); }
template <class S>
LB_INLINE Raw<S>* raw(S* p) { return reinterpret_cast<Raw<S>*>(p); }

template <class R>
LB_INLINE native::Register<Widened<R>> widen_raw(native::Vector<R, native::kWidth<Widened<R>>> x) {
  if constexpr (sizeof(R) < 4) return native::widen<i32, R>(x);
  else return x;
}

// Gathers and scatters point their inactive lanes at a spare element, so that they need no branches.
// They move one lane at a time: the gather instructions are no faster on most AVX2 processors.
template <class R>
inline constexpr R kZero = 0;

template <class R>
LB_INLINE Vec<i64> addresses(const R* p, Vec<i64> offsets, Mask lanes, const R* spare) {
  return select(lanes, (offsets << __builtin_ctz(sizeof(R))) + i64(p), i64(spare));
}

template <class R, int First, class At, int... I>
LB_INLINE native::Register<Widened<R>> read_part(const At& at, native::Indices<I...>) {
  return native::Register<Widened<R>>{*at(First + I)...};
}

// at(lane) is a pointer to a Raw<S>.
template <class S, class At>
LB_INLINE Vec<Computed<S>> read_lanes(const At& at) {
  using V = Vec<Widened<S>>;
  V x;
  LB_FOR_PARTS(V, x.parts[part] = read_part<Raw<S>, part * V::kPartLanes>(at, native::UpTo<V::kPartLanes>{}));
  return decode<S>(x);
}

template <class S, class At, int... I>
LB_INLINE void write_lanes(const At& at, Vec<Computed<S>> x, native::Indices<I...>) {
  const Vec<Widened<S>> encoded = encode<S>(x);
  ((*at(I) = Raw<S>(encoded[I])), ...);
}
}  // namespace detail

template <class S>
LB_INLINE Computed<S> load(const S* p) { return detail::decode<S>(detail::Widened<S>(*detail::raw(p))); }

template <class S>
LB_INLINE void store(S* p, Computed<S> x) { *detail::raw(p) = detail::Raw<S>(detail::encode<S>(x)); }

template <class S>
LB_INLINE Vec<Computed<S>> gather(const S* p, Vec<i64> offsets, AllLanes) {
  return detail::read_lanes<S>([&](int lane) LB_LAMBDA { return detail::raw(p) + offsets[lane]; });
}

template <class S>
LB_INLINE Vec<Computed<S>> gather(const S* p, Vec<i64> offsets, Mask lanes) {
  using R = detail::Raw<S>;
  const Vec<i64> at = detail::addresses(detail::raw(p), offsets, lanes, &detail::kZero<R>);
  return detail::read_lanes<S>([&](int lane) LB_LAMBDA { return reinterpret_cast<const R*>(at[lane]); });
}

// Of lanes with equal offsets, the last one wins.
template <class S>
LB_INLINE void scatter(S* p, Vec<i64> offsets, Vec<Computed<S>> x, AllLanes) {
  detail::write_lanes<S>([&](int lane) LB_LAMBDA { return detail::raw(p) + offsets[lane]; }, x,
                         native::UpTo<kLanes>{});
}

template <class S>
LB_INLINE void scatter(S* p, Vec<i64> offsets, Vec<Computed<S>> x, Mask lanes) {
  using R = detail::Raw<S>;
  R spare;
  const Vec<i64> at = detail::addresses(detail::raw(p), offsets, lanes, &spare);
  detail::write_lanes<S>([&](int lane) LB_LAMBDA { return reinterpret_cast<R*>(at[lane]); }, x,
                         native::UpTo<kLanes>{});
}

template <class S>
LB_INLINE Vec<Computed<S>> load(const S* p, AllLanes) {
  using R = detail::Raw<S>;
  using V = Vec<detail::Widened<S>>;
  constexpr int width = V::kPartLanes;
#if LB_F16_INSTRUCTIONS
  if constexpr (kSame<S, f16>)
    LB_RETURN_PARTS(Vec<Computed<S>>, native::from_halves(native::load<R, width>(detail::raw(p))));
#endif
  const R* from = detail::raw(p);
  V x;
  LB_FOR_PARTS(V, x.parts[part] = detail::widen_raw<R>(native::load<R, width>(from + part * width)));
  return detail::decode<S>(x);
}

template <class S>
LB_INLINE void store(S* p, Vec<Computed<S>> x, AllLanes) {
  using V = Vec<detail::Widened<S>>;
  constexpr int width = V::kPartLanes;
#if LB_F16_INSTRUCTIONS
  if constexpr (kSame<S, f16>)
    return native::store<detail::Raw<S>, width>(detail::raw(p), native::to_halves(x.parts[0]));
#endif
  const V encoded = detail::encode<S>(x);
  if constexpr (sizeof(S) < 4)
    LB_FOR_PARTS(V, native::store_low_bytes(detail::raw(p) + part * width, encoded.parts[part]));
  else LB_FOR_PARTS(V, native::store(p + part * width, encoded.parts[part]));
}

template <class S>
LB_INLINE Vec<Computed<S>> load(const S* p, Mask lanes) {
  using V [[maybe_unused]] = Vec<detail::Widened<S>>;
#if LB_AVX512
  using R = detail::Raw<S>;
  constexpr int width = V::kPartLanes;
  V x;
  LB_FOR_PARTS(V, x.parts[part] = detail::widen_raw<R>(native::load_masked<R, width>(
                      detail::raw(p) + part * width, to_bits(lanes) >> part * width)));
  return detail::decode<S>(x);
#else
#if LB_AVX2
  if constexpr (sizeof(S) >= 4)
    LB_RETURN_PARTS(V, native::load_masked(p + part * V::kPartLanes, detail::mask_part<S, part>(lanes)));
  else
#endif
    return all(lanes) ? load(p, AllLanes{}) : gather(p, iota(0), lanes);
#endif
}

template <class S>
LB_INLINE void store(S* p, Vec<Computed<S>> x, Mask lanes) {
  using V [[maybe_unused]] = Vec<detail::Widened<S>>;
#if LB_AVX512
  using R = detail::Raw<S>;
  constexpr int width = V::kPartLanes;
  const V encoded = detail::encode<S>(x);
  LB_FOR_PARTS(V, native::store_masked<R, width>(
                      detail::raw(p) + part * width,
                      __builtin_convertvector(encoded.parts[part], native::Vector<R, width>),
                      to_bits(lanes) >> part * width));
#else
#if LB_AVX2
  if constexpr (sizeof(S) >= 4)
    LB_FOR_PARTS(V, native::store_masked(p + part * V::kPartLanes, x.parts[part],
                                         detail::mask_part<S, part>(lanes)));
  else
#endif
    all(lanes) ? store(p, x, AllLanes{}) : scatter(p, iota(0), x, lanes);
#endif
}

template <class S, class Lanes>
LB_INLINE Vec<Computed<S>> load_strided(const S* p, i64 stride, Lanes lanes) {
  using V = Vec<Computed<S>>;
  if (stride == 1) return load(p, lanes);
  if (stride == 0) return any(lanes) ? select(lanes, V(load(p)), V{}) : V{};
  if constexpr (kSame<Lanes, AllLanes>)
    return detail::read_lanes<S>([&](int lane) LB_LAMBDA { return detail::raw(p) + lane * stride; });
  else return gather(p, iota(0) * stride, lanes);
}

template <class S, class Lanes>
LB_INLINE void store_strided(S* p, i64 stride, Vec<Computed<S>> x, Lanes lanes) {
  if (stride == 1) return store(p, x, lanes);
  if constexpr (kSame<Lanes, AllLanes>)
    detail::write_lanes<S>([&](int lane) LB_LAMBDA { return detail::raw(p) + lane * stride; }, x,
                           native::UpTo<kLanes>{});
  else scatter(p, iota(0) * stride, x, lanes);
}

}  // namespace lb
