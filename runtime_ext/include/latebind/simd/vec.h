// Vec<T>, its operators, and the sets of active lanes that loops and memory operations take.
#pragma once

#include "latebind/simd/native.h"

// Runs a statement with the constant `part` set to each register of V. Unlike a loop or a lambda, this
// leaves the optimiser nothing to unroll or inline.
#define LB_FOR_PARTS(V, ...)                      \
  do {                                            \
    { constexpr int part = 0; __VA_ARGS__; }      \
    if constexpr (V::kParts > 1) {                \
      constexpr int part = 1; __VA_ARGS__;        \
    }                                             \
    if constexpr (V::kParts > 2) {                \
      { constexpr int part = 2; __VA_ARGS__; }    \
      { constexpr int part = 3; __VA_ARGS__; }    \
    }                                             \
  } while (false)

// Returns the V whose registers are the expression's values for each `part`.
#define LB_RETURN_PARTS(V, ...)                          \
  do {                                                   \
    V result;                                            \
    LB_FOR_PARTS(V, result.parts[part] = (__VA_ARGS__)); \
    return result;                                       \
  } while (false)

namespace lb {

// kLanes values of f32, f64, i32, i64 or bool. It is an array of registers because GCC compares and selects
// lane by lane in a vector wider than the hardware's.
template <class T>
struct Vec {
  using Element = Choose<kSame<T, bool>, i32, T>;  // true is -1
  using Part = native::Register<Element>;
  using Truth = Vec<Choose<kSame<T, bool>, T, bool>>;
  static constexpr int kPartLanes = native::kWidth<Element>;
  static constexpr int kParts = kLanes / kPartLanes;

  Part parts[kParts];

  Vec() = default;
  LB_INLINE Vec(T x) { LB_FOR_PARTS(Vec, parts[part] = native::broadcast(to_element(x))); }

  LB_INLINE T operator[](i64 lane) const {
    return T(parts[kParts == 1 ? 0 : size_t(lane) / kPartLanes][size_t(lane) % kPartLanes]);
  }
  LB_INLINE void set(i64 lane, T x) {
    parts[kParts == 1 ? 0 : size_t(lane) / kPartLanes][size_t(lane) % kPartLanes] = to_element(x);
  }

#define LB_OPERATOR(op)                                        \
  friend LB_INLINE Vec operator op(Vec a, Vec b) {             \
    LB_RETURN_PARTS(Vec, a.parts[part] op b.parts[part]);      \
  }                                                            \
  LB_INLINE Vec& operator op##=(Vec b) { return *this = *this op b; }
  LB_OPERATOR(+) LB_OPERATOR(-) LB_OPERATOR(*) LB_OPERATOR(/) LB_OPERATOR(&) LB_OPERATOR(|) LB_OPERATOR(^)
#undef LB_OPERATOR

  friend LB_INLINE Vec operator-(Vec a) { LB_RETURN_PARTS(Vec, -a.parts[part]); }
  friend LB_INLINE Vec operator~(Vec a) { LB_RETURN_PARTS(Vec, ~a.parts[part]); }
  friend LB_INLINE Truth operator!(Vec a) {
    if constexpr (kSame<T, bool>) return ~a;
    else return a == T(0);
  }

  // The count must be less than the width; shift_left and shift_right take any.
  friend LB_INLINE Vec operator<<(Vec a, int count) { LB_RETURN_PARTS(Vec, a.parts[part] << count); }
  friend LB_INLINE Vec operator>>(Vec a, int count) { LB_RETURN_PARTS(Vec, a.parts[part] >> count); }

#define LB_COMPARISON(op, on_masks)                                                                \
  friend LB_INLINE Truth operator op(Vec a, Vec b) {                                               \
    using Wide = native::Register<i64>;                                                            \
    if constexpr (kSame<T, bool>) return on_masks;                                                 \
    else if constexpr (sizeof(T) == 4) LB_RETURN_PARTS(Truth, a.parts[part] op b.parts[part]);     \
    else LB_RETURN_PARTS(Truth, native::narrow_pair<i32, i64>(                                     \
        Wide(a.parts[2 * part] op b.parts[2 * part]),                                              \
        Wide(a.parts[2 * part + 1] op b.parts[2 * part + 1])));                                    \
  }
  LB_COMPARISON(==, ~(a ^ b))
  LB_COMPARISON(!=, a ^ b)
  LB_COMPARISON(<, ~a & b)
  LB_COMPARISON(<=, ~a | b)
  LB_COMPARISON(>, a & ~b)
  LB_COMPARISON(>=, a | ~b)
#undef LB_COMPARISON

 private:
  static LB_INLINE Element to_element(T x) {
    if constexpr (kSame<T, bool>) return -i32(x);
    else return x;
  }
};

using Mask = Vec<bool>;

namespace detail {
template <class V>
struct Shape {
  using Lane = V;
  template <class U> using With = U;
};
template <class T>
struct Shape<Vec<T>> {
  using Lane = T;
  template <class U> using With = Vec<U>;
};
}  // namespace detail

// For code that serves both T and Vec<T>: the type of one lane, and V with its lanes changed to U.
template <class V>
using Lane = typename detail::Shape<V>::Lane;
template <class V, class U>
using With = typename detail::Shape<V>::template With<U>;

template <class V>
constexpr bool kIsVec = !kSame<V, Lane<V>>;
template <class V>
constexpr bool kIsFloat = kSame<Lane<V>, f32> || kSame<Lane<V>, f64>;

// The same bits as another type of the same width.
template <class To, class V>
LB_INLINE With<V, To> reinterpret(V x) {
  if constexpr (kIsVec<V>) LB_RETURN_PARTS(Vec<To>, typename Vec<To>::Part(x.parts[part]));
  else return __builtin_bit_cast(To, x);
}

template <class V>
LB_INLINE auto bits_of(V x) { return reinterpret<Choose<sizeof(Lane<V>) == 4, i32, i64>>(x); }

// Stands for a mask that is known to be true everywhere.
struct AllLanes {};

LB_INLINE AllLanes operator&(AllLanes, AllLanes) { return {}; }
LB_INLINE Mask operator&(AllLanes, Mask mask) { return mask; }
LB_INLINE Mask operator&(Mask mask, AllLanes) { return mask; }

constexpr uint32_t kAllBits = (1u << kLanes) - 1;

LB_INLINE uint32_t to_bits(AllLanes) { return kAllBits; }
LB_INLINE uint32_t to_bits(Mask mask) {
  uint32_t bits = native::mask_bits(mask.parts[0]);
  if constexpr (Mask::kParts > 1) bits |= native::mask_bits(mask.parts[Mask::kParts - 1]) << Mask::kPartLanes;
  return bits;
}

LB_INLINE bool any(AllLanes) { return true; }
LB_INLINE bool all(AllLanes) { return true; }
LB_INLINE bool any(bool lane) { return lane; }
LB_INLINE bool all(bool lane) { return lane; }
LB_INLINE bool any(Mask mask) { return to_bits(mask) != 0; }
LB_INLINE bool all(Mask mask) { return to_bits(mask) == kAllBits; }

// Whether every lane is below `limit`, when both are read as unsigned.
LB_INLINE bool all_below(i32 lane, i32 limit) { return uint32_t(lane) < uint32_t(limit); }
LB_INLINE bool all_below(Vec<i32> x, i32 limit) {
#if LB_AVX512  // GCC would widen the comparison's bits to a Mask, and narrow them again.
  return !__builtin_ia32_ucmpd512_mask(x.parts[0], native::broadcast(limit), /* not less */ 5, kAllBits);
#else
  return all(x + INT32_MIN < limit + INT32_MIN);
#endif
}

namespace detail {
// The lanes of a mask that go with one register of a Vec<T>, as wide as T.
template <class T, int Part>
LB_INLINE auto mask_part(Mask mask) {
  if constexpr (sizeof(T) == 8) return native::widen_half<i64, i32, Part % 2>(mask.parts[Part / 2]);
  else return mask.parts[Part];
}

template <class T>
LB_INLINE Vec<T> lane_numbers() {
  constexpr int width = Vec<T>::kPartLanes;
  LB_RETURN_PARTS(Vec<T>, native::ramp<T>(native::UpTo<width>{}) + T(part * width));
}
}  // namespace detail

template <class V>
LB_INLINE V select(bool condition, V a, Like<V> b) { return condition ? a : b; }
template <class V>
LB_INLINE V select(AllLanes, V a, Like<V>) { return a; }
template <class T>
LB_INLINE Vec<T> select(Mask condition, Vec<T> a, Like<Vec<T>> b) {
  LB_RETURN_PARTS(Vec<T>, native::blend(detail::mask_part<T, part>(condition), a.parts[part], b.parts[part]));
}

LB_INLINE Mask first_lanes(i64 count) {
  return detail::lane_numbers<i32>() < i32(greater(0, lesser(count, kLanes)));
}

LB_INLINE Vec<i64> iota(i64 start) { return detail::lane_numbers<i64>() + start; }

// A mask that is known to be true in exactly its first `count` lanes.
struct FirstLanes : Mask {
  int count;
};

// Calls body(i, lanes) for each vector of [begin, end). Only a partial last one gets a mask.
template <class Body>
LB_INLINE void for_lanes(i64 begin, i64 end, Body body) {
  i64 i = begin;
  for (; i <= end - kLanes; i += kLanes) body(i, AllLanes{});
  if (i < end) body(i, FirstLanes{first_lanes(end - i), int(end - i)});
}

namespace detail {
// Applies a scalar function to each lane. Out of line, as it serves only slow and rare cases.
template <class F, class T, class... Rest>
__attribute__((noinline)) auto each_lane(F function, Vec<T> first, Rest... rest) {
  Vec<decltype(function(first[0], rest[0]...))> result{};
  for (int lane = 0; lane < kLanes; ++lane) result.set(lane, function(first[lane], rest[lane]...));
  return result;
}

template <class F, class V, class... Rest>
LB_INLINE auto lanewise(F function, V first, Rest... rest) {
  if constexpr (kIsVec<V>) return each_lane(function, first, rest...);
  else return function(first, rest...);
}
}  // namespace detail

}  // namespace lb
