// Stockham's mixed-radix algorithm, which needs no reordering pass.
#include "latebind/kernels/fft/fft_lanes.h"

#include "latebind/kernels/floats.h"

namespace lb::fft {
namespace {

// Replaces x[0, radix) by its transform. `roots` are the radix's own. A Radix of 0 is one known at run time.
template <int Radix, class T>
LB_INLINE void butterfly(ComplexLanes<T>* x, int radix, const T* roots) {
  using C = ComplexLanes<T>;
  const auto times_minus_i = [](C z) LB_LAMBDA { return C{z.im, -z.re}; };
  if constexpr (Radix == 2) {
    const C a = x[0], b = x[1];
    x[0] = a + b, x[1] = a - b;
  } else if constexpr (Radix == 4) {
    const C even_sum = x[0] + x[2], even_step = x[0] - x[2];
    const C odd_sum = x[1] + x[3], odd_step = times_minus_i(x[1] - x[3]);
    x[0] = even_sum + odd_sum, x[1] = even_step + odd_step;
    x[2] = even_sum - odd_sum, x[3] = even_step - odd_step;
  } else {
    // Inputs j and radix - j meet conjugate roots, so their sum takes cosines and their difference sines.
    constexpr int kPairs = (Radix ? Radix : kLargestRadix) / 2;
    const auto add_scaled = [](C total, C z, T factor) LB_LAMBDA {
      const auto wide = native::broadcast(factor);
      return C{native::mul_add<T>(z.re, wide, total.re), native::mul_add<T>(z.im, wide, total.im)};
    };
    const C first = x[0];
    C sums[kPairs], differences[kPairs];
#pragma GCC unroll 2
    for (int j = 1; j <= radix / 2; ++j) {
      sums[j - 1] = x[j] + x[radix - j], differences[j - 1] = x[j] - x[radix - j];
      x[0] = x[0] + sums[j - 1];
    }
#pragma GCC unroll 2
    for (int k = 1; k <= radix / 2; ++k) {
      C even = first, odd{};
#pragma GCC unroll 2
      for (int j = 0, root = k; j < radix / 2; ++j, root += root + k < radix ? k : k - radix) {
        even = add_scaled(even, sums[j], roots[2 * root]);
        odd = add_scaled(odd, differences[j], roots[2 * root + 1]);
      }
      x[k] = even - times_minus_i(odd), x[radix - k] = even + times_minus_i(odd);
    }
  }
}

// Splits each of `stride` interleaved transforms of length n / stride into `radix` shorter ones.
template <int Radix, class T>
void pass(ComplexLanes<T>* __restrict to, const ComplexLanes<T>* __restrict from, i64 n, i64 stride,
          int any_radix, const T* __restrict roots) {
  using C = ComplexLanes<T>;
  constexpr int kSize = Radix ? Radix : kLargestRadix;
  const int radix = Radix ? Radix : any_radix;
  const i64 gap = n / radix;
  T own_roots[2 * kSize];
  for (int j = 0; j < radix; ++j) memcpy(own_roots + 2 * j, roots + 2 * j * gap, 2 * sizeof(T));
  for (i64 start = 0; start < gap; start += stride) {
    for (i64 i = 0; i < stride; ++i) {
      C x[kSize];
      const auto read = [&](int j) LB_LAMBDA {
        const C& z = from[start + i + j * gap];
        x[j].re = z.re, x[j].im = z.im;
      };
      const auto write = [&](int j) LB_LAMBDA {
        const C z = j && start ? x[j] * C::broadcast(roots + 2 * j * start) : x[j];
        C& place = to[start * radix + i + j * stride];
        place.re = z.re, place.im = z.im;
      };
      if constexpr (Radix) LB_UNROLL for (int j = 0; j < Radix; ++j) read(j);
      else for (int j = 0; j < radix; ++j) read(j);
      butterfly<Radix>(x, radix, own_roots);
      if constexpr (Radix) LB_UNROLL for (int j = 0; j < Radix; ++j) write(j);
      else for (int j = 0; j < radix; ++j) write(j);
    }
  }
}

}  // namespace

bool is_smooth(i64 n) {
  for (i64 factor = 2; factor <= kLargestRadix && n > kLargestRadix; ++factor)
    while (n % factor == 0) n /= factor;
  return n <= kLargestRadix;
}

template <class T>
LaneTransform<T>::LaneTransform(i64 n) : n_(n), roots_(TableKind::kRoots, n, 2 * n, [n](T* roots) {
  for (i64 k = 0; k < n; ++k) {
    const Root root = root_of_unity(k, n);
    roots[2 * k] = T(root.re), roots[2 * k + 1] = T(root.im);
  }
}) {}

template <class T>
ComplexLanes<T>* LaneTransform<T>::run(ComplexLanes<T>* input, ComplexLanes<T>* spare) const {
  for (i64 stride = 1; stride < n_;) {
    const i64 left = n_ / stride;
    int radix = left % 4 ? 2 : 4;
    while (left % radix) ++radix;
    const auto step = radix == 4 ? pass<4, T> : radix == 2 ? pass<2, T> : radix == 3 ? pass<3, T>
                      : radix == 5 ? pass<5, T> : pass<0, T>;
    step(spare, input, n_, stride, radix, roots_);
    ComplexLanes<T>* const filled = spare;
    spare = input, input = filled, stride *= radix;
  }
  return input;
}

#define LB_INSTANTIATE(T) template class LaneTransform<T>;
LB_FOR_FLOATS(LB_INSTANTIATE)

}  // namespace lb::fft
