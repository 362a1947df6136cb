// Operations on one hardware register: the only part of the SIMD layer that knows the instruction set.
// The intrinsics headers take longer to parse than a kernel takes to compile, so this uses the compilers'
// vector extensions, and single instructions in assembly where GCC's and Clang's builtins differ.
#pragma once

#include "latebind/program/core.h"

#if defined(__AVX512F__) && defined(__AVX512DQ__) && defined(__AVX512BW__) && defined(__AVX512VL__)
#define LB_AVX512 1
#elif defined(__AVX2__) && defined(__FMA__)
#define LB_AVX2 1
#elif defined(__aarch64__)
#define LB_NEON 1
#endif

#if LB_AVX512 || LB_AVX2
#define LB_AVX 1
#endif

namespace lb {

#if LB_AVX512
constexpr int kRegisterBytes = 64, kRegisters = 32, kLanes = 16;
#elif LB_AVX2
constexpr int kRegisterBytes = 32, kRegisters = 16, kLanes = 8;
#elif LB_NEON
constexpr int kRegisterBytes = 16, kRegisters = 32, kLanes = 8;
#else
constexpr int kRegisterBytes = 16, kRegisters = 16, kLanes = 8;
#endif

template <class A, class B>
constexpr bool kSame = false;
template <class A>
inline constexpr bool kSame<A, A> = true;

namespace detail {
template <bool First, class A, class B>
struct Choice { using type = A; };
template <class A, class B>
struct Choice<false, A, B> { using type = B; };
}  // namespace detail

template <bool First, class A, class B>
using Choose = typename detail::Choice<First, A, B>::type;

// A parameter of this type converts to T and takes no part in deducing it.
template <class T>
using Like = Choose<true, T, T>;

namespace native {

template <class T, int N>
struct VectorOf {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
  typedef T unaligned __attribute__((vector_size(N * sizeof(T)), aligned(1), may_alias));
};

template <class T, int N>
using Vector = typename VectorOf<T, N>::type;

template <class T>
constexpr int kWidth = kRegisterBytes / sizeof(T);

template <class T>
using Register = Vector<T, kWidth<T>>;

template <int... I>
struct Indices {};
template <int N, int... I>
struct Count : Count<N - 1, N - 1, I...> {};
template <int... I>
struct Count<0, I...> { using type = Indices<I...>; };
template <int N>
using UpTo = typename Count<N>::type;

template <class T, int N = kWidth<T>>
LB_INLINE Vector<T, N> load(const T* p) {
  return *reinterpret_cast<const typename VectorOf<T, N>::unaligned*>(p);
}

template <class T, int N = kWidth<T>>
LB_INLINE void store(T* p, Vector<T, N> x) {
  *reinterpret_cast<typename VectorOf<T, N>::unaligned*>(p) = x;
}

// Subtracting zero keeps the sign of -0.0, which adding would lose.
template <class T>
LB_INLINE Register<T> broadcast(T x) { return x - Register<T>{}; }

template <class T, int... I>
LB_INLINE Register<T> ramp(Indices<I...>) { return Register<T>{T(I)...}; }

// Lanes I... of a followed by b.
template <int... I, class R>
LB_INLINE R shuffle(R a, R b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, I...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){I...});
#endif
}

template <class R, int... I>
LB_INLINE R even_lanes(R a, R b, Indices<I...>) { return shuffle<2 * I...>(a, b); }

// Swaps each lane with the one whose number differs by the bit `Distance`.
template <int Distance, class R, int... I>
LB_INLINE R swap_lanes(R a, Indices<I...>) { return shuffle<(I ^ Distance)...>(a, a); }

template <class T, int Half, int... I>
LB_INLINE Vector<T, sizeof...(I)> half(Register<T> x, Indices<I...>) {
#if defined(__clang__) || __GNUC__ >= 12
  return __builtin_shufflevector(x, x, (Half * sizeof...(I) + I)...);
#else
  return Vector<T, sizeof...(I)>{x[Half * sizeof...(I) + I]...};
#endif
}

template <class T, class Half, int... I>
LB_INLINE Register<T> join(Half low, Half high, Indices<I...>) {
#if defined(__clang__) || __GNUC__ >= 12
  return __builtin_shufflevector(low, high, I..., (sizeof...(I) + I)...);
#else
  return Register<T>{low[I]..., high[I]...};
#endif
}

// Converts to a wider type, filling a register. GCC would do it in pieces, or lane by lane.
template <class To, class From>
LB_INLINE Register<To> widen(Vector<From, kWidth<To>> x) {
#if LB_AVX && !defined(__clang__)
  Register<To> y;
  if constexpr (kSame<From, u8>) asm("vpmovzxbd %x1, %0" : "=v"(y) : "vm"(x));
  else if constexpr (kSame<From, i8>) asm("vpmovsxbd %x1, %0" : "=v"(y) : "vm"(x));
  else if constexpr (kSame<From, uint16_t>) asm("vpmovzxwd %1, %0" : "=v"(y) : "vm"(x));
  else if constexpr (kSame<From, i16>) asm("vpmovsxwd %1, %0" : "=v"(y) : "vm"(x));
  else if constexpr (kSame<From, i32> && kSame<To, i64>) asm("vpmovsxdq %1, %0" : "=v"(y) : "vm"(x));
  else if constexpr (kSame<From, i32> && kSame<To, f64>) asm("vcvtdq2pd %1, %0" : "=v"(y) : "vm"(x));
  else if constexpr (kSame<From, f32> && kSame<To, f64>) asm("vcvtps2pd %1, %0" : "=v"(y) : "vm"(x));
  else y = __builtin_convertvector(x, Register<To>);
  return y;
#else
  return __builtin_convertvector(x, Register<To>);
#endif
}

template <class To, class From, int Half>
LB_INLINE Register<To> widen_half(Register<From> x) {
  return widen<To, From>(half<From, Half>(x, UpTo<kWidth<To>>{}));
}

// Converts two registers of an 8-byte type to one of a 4-byte type.
template <class To, class From>
LB_INLINE Register<To> narrow_pair(Register<From> low, Register<From> high) {
  if constexpr (kSame<From, i64> && kSame<To, i32>) {
#if LB_AVX2
    const auto mixed = shuffle<0, 2, 8, 10, 4, 6, 12, 14>(Register<f32>(low), Register<f32>(high));
    return Register<To>(shuffle<0, 2, 1, 3>(Register<From>(mixed), Register<From>(mixed)));
#else
    return even_lanes(Register<To>(low), Register<To>(high), UpTo<kWidth<To>>{});
#endif
  } else {
    using Half = Vector<To, kWidth<From>>;
    return join<To>(__builtin_convertvector(low, Half), __builtin_convertvector(high, Half),
                    UpTo<kWidth<From>>{});
  }
}

// Stores the low one or two bytes of each lane.
template <class To>
LB_INLINE void store_low_bytes(To* p, Register<i32> x) {
#if LB_AVX2
  x &= sizeof(To) == 1 ? 0xff : 0xffff;
  const auto words = __builtin_ia32_packusdw128(half<i32, 0>(x, UpTo<4>{}), half<i32, 1>(x, UpTo<4>{}));
  if constexpr (sizeof(To) == 2) {
    memcpy(p, &words, 16);
  } else {
    const i64 bytes = Vector<i64, 2>(__builtin_ia32_packuswb128(words, words))[0];
    memcpy(p, &bytes, 8);
  }
#else
  store<To, kWidth<i32>>(p, __builtin_convertvector(x, Vector<To, kWidth<i32>>));
#endif
}

// A mask is a register of integers in which each lane is 0 or -1.
template <class M, class R>
LB_INLINE R blend(M mask, R a, R b) {
#if LB_AVX
  return mask < 0 ? a : b;
#else
  return R((mask & M(a)) | (~mask & M(b)));
#endif
}

// GCC does not turn these conditionals on floats into the one instruction that they describe.
#if LB_AVX
#define LB_EXTREME(name, op, instruction)                                                        \
  template <class T>                                                                             \
  LB_INLINE Register<T> name(Register<T> a, Register<T> b) {                                     \
    if constexpr (kSame<T, f32>) asm(instruction "ps %2, %1, %0" : "=v"(a) : "v"(a), "v"(b));    \
    else if constexpr (kSame<T, f64>) asm(instruction "pd %2, %1, %0" : "=v"(a) : "v"(a), "v"(b)); \
    else a = a op b ? a : b;                                                                     \
    return a;                                                                                    \
  }
#else
#define LB_EXTREME(name, op, instruction) \
  template <class T>                      \
  LB_INLINE Register<T> name(Register<T> a, Register<T> b) { return a op b ? a : b; }
#endif
LB_EXTREME(below, <, "vmin")
LB_EXTREME(above, >, "vmax")
#undef LB_EXTREME

LB_INLINE uint32_t mask_bits(Register<i32> mask) {
#if LB_AVX512
  return __builtin_ia32_cvtd2mask512(mask);
#elif LB_AVX2
  return __builtin_ia32_movmskps256(Register<f32>(mask));
#elif defined(__SSE2__)
  return __builtin_ia32_movmskps(Register<f32>(mask));
#else
  const Register<i32> bits = mask & Register<i32>{1, 2, 4, 8};
  const Vector<uint64_t, 2> pairs = Vector<uint64_t, 2>(bits);
  const uint64_t both = pairs[0] | pairs[1];
  return uint32_t(both | both >> 32);
#endif
}

#if LB_AVX512
template <class T, int N>
LB_INLINE Vector<T, N> load_masked(const T* p, uint16_t bits) {
  const auto& source = *reinterpret_cast<const char(*)[N * sizeof(T)]>(p);
  Vector<T, N> x;
  asm("vmovdqu%c3 %1, %0%{%2%}%{z%}" : "=v"(x) : "m"(source), "Yk"(bits), "i"(8 * sizeof(T)));
  return x;
}

template <class T, int N>
LB_INLINE void store_masked(T* p, Vector<T, N> x, uint16_t bits) {
  auto& target = *reinterpret_cast<char(*)[N * sizeof(T)]>(p);
  asm("vmovdqu%c3 %1, %0%{%2%}" : "+m"(target) : "v"(x), "Yk"(bits), "i"(8 * sizeof(T)));
}
#elif LB_AVX2
template <class T, class M>
LB_INLINE Register<T> load_masked(const T* p, M mask) {
  return Register<T>(__builtin_ia32_maskloadps256(reinterpret_cast<const Register<f32>*>(p),
                                                  Register<i32>(mask)));
}

template <class T, class M>
LB_INLINE void store_masked(T* p, Register<T> x, M mask) {
  if constexpr (sizeof(T) == 4)
    __builtin_ia32_maskstoreps256(reinterpret_cast<Register<f32>*>(p), mask, Register<f32>(x));
  else
    __builtin_ia32_maskstorepd256(reinterpret_cast<Register<f64>*>(p), Vector<long long, 4>(mask),
                                  Register<f64>(x));
}
#endif

#if LB_AVX || LB_NEON
constexpr bool kHasFma = true;
#else
constexpr bool kHasFma = false;
#endif

template <class T>
LB_INLINE Register<T> fma(Register<T> a, Register<T> b, Register<T> c) {
#if __has_builtin(__builtin_elementwise_fma)
  return __builtin_elementwise_fma(a, b, c);
#elif LB_AVX512
  if constexpr (kSame<T, f32>) return __builtin_ia32_vfmaddps512_mask(a, b, c, 0xffff, 4);
  else return __builtin_ia32_vfmaddpd512_mask(a, b, c, 0xff, 4);
#elif LB_AVX2
  if constexpr (kSame<T, f32>) return __builtin_ia32_vfmaddps256(a, b, c);
  else return __builtin_ia32_vfmaddpd256(a, b, c);
#elif LB_NEON
  if constexpr (kSame<T, f32>) asm("fmla %0.4s, %1.4s, %2.4s" : "+w"(c) : "w"(a), "w"(b));
  else asm("fmla %0.2d, %1.2d, %2.2d" : "+w"(c) : "w"(a), "w"(b));
  return c;
#else
  for (int lane = 0; lane < kWidth<T>; ++lane) {
    if constexpr (kSame<T, f32>) c[lane] = __builtin_fmaf(a[lane], b[lane], c[lane]);
    else c[lane] = __builtin_fma(a[lane], b[lane], c[lane]);
  }
  return c;
#endif
}

// a * b + c as fast as the hardware does it: fused where there is an instruction for that.
template <class T>
LB_INLINE Register<T> mul_add(Register<T> a, Register<T> b, Register<T> c) {
  if constexpr (kHasFma) return fma<T>(a, b, c);
  else return a * b + c;
}

#if LB_AVX
#define LB_INSTRUCTION(x86, operands, arm, builtin)                            \
  if constexpr (kSame<T, f32>) asm(x86 "ps " operands : "=v"(x) : "v"(x));     \
  else asm(x86 "pd " operands : "=v"(x) : "v"(x))
#elif LB_NEON
#define LB_INSTRUCTION(x86, operands, arm, builtin)                            \
  if constexpr (kSame<T, f32>) asm(arm " %0.4s, %1.4s" : "=w"(x) : "w"(x));    \
  else asm(arm " %0.2d, %1.2d" : "=w"(x) : "w"(x))
#else
#define LB_INSTRUCTION(x86, operands, arm, builtin) \
  for (int lane = 0; lane < kWidth<T>; ++lane) x[lane] = T(builtin(x[lane]))
#endif

#if LB_AVX512
#define LB_ROUND "vrndscale"
#else
#define LB_ROUND "vround"
#endif

#define LB_UNARY(name, ...)                   \
  template <class T>                          \
  LB_INLINE Register<T> name(Register<T> x) { \
    LB_INSTRUCTION(__VA_ARGS__);              \
    return x;                                 \
  }
LB_UNARY(sqrt, "vsqrt", "%1, %0", "fsqrt", __builtin_sqrt)
LB_UNARY(round, LB_ROUND, "$8, %1, %0", "frintn", __builtin_rint)
LB_UNARY(floor, LB_ROUND, "$9, %1, %0", "frintm", __builtin_floor)
LB_UNARY(ceil, LB_ROUND, "$10, %1, %0", "frintp", __builtin_ceil)
LB_UNARY(trunc, LB_ROUND, "$11, %1, %0", "frintz", __builtin_trunc)
#undef LB_UNARY
#undef LB_ROUND
#undef LB_INSTRUCTION

#if LB_AVX && defined(__F16C__)
#define LB_F16_INSTRUCTIONS 1
using Halves = Vector<uint16_t, kWidth<f32>>;

LB_INLINE Register<f32> from_halves(Halves halves) {
  Register<f32> x;
  asm("vcvtph2ps %1, %0" : "=v"(x) : "v"(halves));
  return x;
}

LB_INLINE Halves to_halves(Register<f32> x) {
  Halves halves;
  asm("vcvtps2ph $0, %1, %0" : "=v"(halves) : "v"(x));
  return halves;
}
#endif

}  // namespace native
}  // namespace lb
