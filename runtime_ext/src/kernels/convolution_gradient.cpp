#include "latebind/kernels/convolution/convolution_gradient.h"

#include "latebind/kernels/convolution/convolution_window.h"
#include "latebind/kernels/products/gemm.h"

namespace lb {
namespace {

using namespace detail;

constexpr i64 kTilePixels = 96;

// sums += a * b. Depthwise products are one column wide, so they are vectorised across groups instead.
template <class T>
LB_INLINE void add_products(T* sums, const T* a, const T* b, i64 count) {
  i64 i = 0;
  for (constexpr AllLanes all; i + kLanes <= count; i += kLanes)
    store(sums + i, mul_add(load(a + i, all), load(b + i, all), load(sums + i, all)), all);
  for (; i < count; ++i) sums[i] = mul_add(a[i], b[i], sums[i]);
}

// Adds the share of pixels [begin, end) to sums[tap, channel].
template <class T>
void add_depthwise_gradient(T* sums, const Window<T>& window, const T* grad_out, i64 begin, i64 end) {
  const i64 channels = window.input.size[1];
  for (Pixel pixel(window.out_size, begin); pixel.index < end; ++pixel) {
    window.for_taps(pixel, [&](i64 tap, const T* from) LB_LAMBDA {
      add_products(sums + tap * channels, from, grad_out + pixel.index * channels, channels);
    });
  }
}

}  // namespace

template <class T>
void convolution_weight_gradient(lb_host* host, View<T, 5> grad_weight, View<const T, 5> grad_out,
                                 View<const T, 5> input, const ConvolutionGeometry& geometry) {
  // A transposed convolution has the weight gradient of the ordinary one that maps its output to its input.
  const View<const T, 5>& gradient = geometry.transposed ? input : grad_out;
  const Window<T> window{geometry.transposed ? grad_out : input, gradient.size + 2, grad_weight.size + 2,
                         geometry, false};
  const i64 pixels = gradient.size[0] * spatial_size(gradient);
  const i64 groups = geometry.groups, taps = window.taps();
  const i64 outputs = grad_weight.size[0], inputs = grad_weight.size[1], depth = taps * inputs;
  const i64 size = outputs * depth, filters = outputs / groups;
  if (size == 0 || pixels == 0) return (void)memset(grad_weight.data, 0, size * sizeof(T));
  const bool depthwise = is_depthwise(inputs * groups, outputs, groups);

  // Each thread sums its pixels into weights of its own, so it needs enough of them to repay adding those up.
  const int wanted = threads_for(host, double(pixels) * depth * (outputs / 8. + groups));
  const int threads = int(lesser(wanted, greater(1, pixels / 16)));
  const i64 workspace = gemm::workspace_size<T>(depth, kTilePixels);
  const i64 own_size = ceil_div(workspace + size + kTilePixels * depth, kLanes) * kLanes;
  const Scratch<T> scratch(host, threads * own_size);
  on_threads(host, threads, [&](int thread) {
    T *own = scratch + thread * own_size, *sums = own + workspace, *rows = sums + size;
    const i64 begin = pixels * thread / threads, end = pixels * (thread + 1) / threads;
    memset(sums, 0, size * sizeof(T));
    if (depthwise) return add_depthwise_gradient(sums, window, gradient.data, begin, end);
    for (i64 first = begin; first < end; first += kTilePixels) {
      const i64 count = lesser(kTilePixels, end - first);
      for (i64 group = 0; group < groups; ++group) {
        window.unfold(rows, first, count, group);
        const gemm::Product<T> product{filters, depth, count, sums + group * filters * depth, depth,
                                       {gradient.data + first * outputs + group * filters, 1, outputs},
                                       {rows, depth, 1}};
        gemm::multiply(product.accumulating(), own);
      }
    }
  });

  T* sums = scratch + workspace;
  parallel_for(host, threads_for(host, double(size) * threads), outputs, 1, [&](i64 begin, i64 end, int) {
    for (int thread = 1; thread < threads; ++thread)
      for (i64 o = begin; o < end; ++o)
        for (i64 i = 0, at = depthwise ? o : o * depth; i < depth; ++i, at += depthwise ? outputs : 1)
          sums[at] += sums[thread * own_size + at];
    if (depthwise)
      return copy_matrix<T>(grad_weight.data + begin * taps, taps, {sums + begin, 1, outputs}, end - begin,
                            taps);
    for (i64 o = begin; o < end; ++o)
      copy_matrix<T>(grad_weight.data + o * depth, taps, {sums + o * depth, 1, inputs}, inputs, taps);
  });
}

#define LB_INSTANTIATE(T)                                                                             \
  template void convolution_weight_gradient(lb_host*, View<T, 5>, View<const T, 5>, View<const T, 5>, \
                                            const ConvolutionGeometry&);
LB_FOR_FLOATS(LB_INSTANTIATE)

}  // namespace lb
