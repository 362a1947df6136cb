// What library kernels need to work on tiles of registers: partial rows, transposition and lane sums.
#pragma once

#include "latebind/simd/simd.h"

#define LB_UNROLL _Pragma("GCC unroll 16")

namespace lb::native {

template <class T>
LB_INLINE auto first_mask(int count) {
  using Integer = Choose<sizeof(T) == 4, i32, i64>;
  return ramp<Integer>(UpTo<kWidth<T>>{}) < Integer(count);
}

// The first `count` elements, of at most a register's, and zeros after them.
template <class T>
LB_INLINE Register<T> load_first(const T* p, int count) {
#if LB_AVX512
  return load_masked<T, kWidth<T>>(p, (1 << count) - 1);
#elif LB_AVX2
  return load_masked(p, first_mask<T>(count));
#else
  Register<T> x{};
  LB_UNROLL for (int lane = 0; lane < kWidth<T>; ++lane) x[lane] = lane < count ? p[lane] : 0;
  return x;
#endif
}

// Four floats, and zeros after them.
LB_INLINE Register<f32> load_four(const f32* p) {
#if LB_AVX
  Register<f32> x;
  asm("vmovups %1, %x0" : "=v"(x) : "m"(*reinterpret_cast<const f32(*)[4]>(p)));
  return x;
#else
  return load(p);
#endif
}

// Stores by halves, which beats AVX2's masked store when the count is predictable.
template <class T, int N = kWidth<T>>
LB_INLINE void store_first(T* p, Vector<T, N> x, int count) {
#if LB_AVX512
  // A load from the next row would wait for a masked store, whose vector overlaps it.
  if constexpr (N > 4)
    if (__builtin_constant_p(count) && count == 4) return store<T, 4>(p, Vector<T, 4>{x[0], x[1], x[2], x[3]});
  store_masked<T, N>(p, x, (1 << count) - 1);
#else
  if (count == N) return store<T, N>(p, x);
  if constexpr (N == 2) {
    if (count) *p = x[0];
  } else {
    Vector<T, N / 2> halves[2];
    memcpy(halves, &x, sizeof x);
    if (count < N / 2) return store_first<T, N / 2>(p, halves[0], count);
    store<T, N / 2>(p, halves[0]);
    store_first<T, N / 2>(p + N / 2, halves[1], count - N / 2);
  }
#endif
}

// Stops the compiler from loading x again for each instruction that uses it.
template <class T>
LB_INLINE Register<T> in_register(Register<T> x) {
#if LB_AVX
  asm("" : "+v"(x));
#endif
  return x;
}

// Shuffles within 16 bytes are the cheap ones.
template <class T>
constexpr int kGroup = 16 / sizeof(T);

// Interleaves the lower or upper halves of each group of a and b.
template <class T, int Upper, int... I>
LB_INLINE Register<T> interleave(Register<T> a, Register<T> b, Indices<I...>) {
  constexpr int group = kGroup<T>;
  return shuffle<(I / group * group + Upper * group / 2 + I % group / 2 + I % 2 * kWidth<T>)...>(a, b);
}

template <class T, int Distance, int... I>
LB_INLINE void exchange_groups(Register<T>* rows, Indices<I...> lanes) {
  if constexpr (Distance < kWidth<T>) {
    LB_UNROLL for (int row = 0; row < kWidth<T>; ++row) {
      if (row & Distance) continue;
      const Register<T> a = rows[row], b = rows[row + Distance];
      rows[row] = shuffle<(I & Distance ? kWidth<T> + I - Distance : I)...>(a, b);
      rows[row + Distance] = shuffle<(I & Distance ? kWidth<T> + I : I + Distance)...>(a, b);
    }
    exchange_groups<T, 2 * Distance>(rows, lanes);
  }
}

template <class T>
LB_INLINE void transpose(Register<T> (&rows)[kWidth<T>]) {
  constexpr int width = kWidth<T>, half_group = kGroup<T> / 2;
  LB_UNROLL for (int round = 1; round < kGroup<T>; round *= 2) {
    Register<T> mixed[width];
    LB_UNROLL for (int pair = 0; pair < width / 2; ++pair) {
      const int row = pair / half_group * kGroup<T> + pair % half_group;
      mixed[2 * pair] = interleave<T, 0>(rows[row], rows[row + half_group], UpTo<width>{});
      mixed[2 * pair + 1] = interleave<T, 1>(rows[row], rows[row + half_group], UpTo<width>{});
    }
    LB_UNROLL for (int row = 0; row < width; ++row) rows[row] = mixed[row];
  }
  exchange_groups<T, kGroup<T>>(rows, UpTo<width>{});
}

// Lane i of the result is the sum of the lanes of x[i], for i < kGroup<T>.
template <class T>
LB_INLINE Register<T> lane_sums(const Register<T>* x) {
  constexpr UpTo<kWidth<T>> lanes{};
  const auto fold = [&](Register<T> a, Register<T> b) LB_LAMBDA {
    return interleave<T, 0>(a, b, lanes) + interleave<T, 1>(a, b, lanes);
  };
  Register<T> sums;
  if constexpr (kGroup<T> == 4) sums = fold(fold(x[0], x[2]), fold(x[1], x[3]));
  else sums = fold(x[0], x[1]);
  if constexpr (kRegisterBytes > 32) sums += swap_lanes<2 * kGroup<T>>(sums, lanes);
  if constexpr (kRegisterBytes > 16) sums += swap_lanes<kGroup<T>>(sums, lanes);
  return sums;
}

}  // namespace lb::native
