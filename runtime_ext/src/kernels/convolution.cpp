// Convolution as matrix products: a tile of output pixels at a time, with each one's inputs copied to a row.
#include "latebind/convolution.h"

#include "latebind/convolution_xnnpack.h"
#include "latebind/gemm.h"
#include "latebind/matmul.h"
#include "latebind/simd.h"

namespace lb {
namespace {

constexpr i64 kTilePixels = 96;

template <class T>
i64 spatial_size(const View<T, 5>& x) { return x.size[2] * x.size[3] * x.size[4]; }

// Finds the input pixels that the taps of an output pixel read.
template <class T>
struct Window {
  View<const T, 5> input;
  const i64 *out_size, *kernel_size;  // D, H, W
  const ConvolutionGeometry& geometry;
  bool transposed;

  i64 taps() const { return kernel_size[0] * kernel_size[1] * kernel_size[2]; }

  // Negative where the tap falls on padding, or between the pixels of a transposed convolution's input.
  LB_INLINE i64 source(int axis, i64 position, i64 tap) const {
    const i64 stride = geometry.stride[axis], shift = tap * geometry.dilation[axis] - geometry.padding[axis];
    const i64 at = !transposed ? position * stride + shift
                   : (position - shift) % stride ? -1 : (position - shift) / stride;
    return at < input.size[2 + axis] ? at : -1;
  }

  // Calls visit(tap, channels) for each tap, with null for a pixel that does not exist.
  template <class Visit>
  LB_INLINE void for_taps(i64 pixel, const Visit& visit) const {
    const i64 x = pixel % out_size[2], row = pixel / out_size[2];
    const i64 y = row % out_size[1], z = row / out_size[1] % out_size[0], image = row / out_size[1] / out_size[0];
    i64 tap = 0;
    for (i64 i = 0; i < kernel_size[0]; ++i) {
      for (i64 j = 0; j < kernel_size[1]; ++j) {
        const i64 d = source(0, z, i), h = source(1, y, j);
        const i64 line = ((image * input.size[2] + d) * input.size[3] + h) * input.size[4];
        for (i64 k = 0; k < kernel_size[2]; ++k) {
          const i64 w = source(2, x, k);
          visit(tap++, (d | h | w) < 0 ? nullptr : input.data + (line + w) * input.size[1]);
        }
      }
    }
  }

  // Fills rows[pixel, tap, channel] for one group's channels.
  void unfold(T* rows, i64 first_pixel, i64 pixels, i64 group) const {
    const i64 channels = input.size[1] / geometry.groups;
    for (i64 pixel = first_pixel; pixel < first_pixel + pixels; ++pixel) {
      for_taps(pixel, [&](i64, const T* from) LB_LAMBDA {
        if (!from) memset(rows, 0, channels * sizeof(T));
        else if (channels == 1) *rows = from[group];
        else memcpy(rows, from + group * channels, channels * sizeof(T));
        rows += channels;
      });
    }
  }
};

template <class T>
bool is_pointwise(View<T, 5> out, View<const T, 5> input, View<const T, 5> weight, const ConvolutionGeometry& g) {
  for (int axis = 0; axis < 3; ++axis)
    if (g.stride[axis] != 1 || g.padding[axis] != 0 || out.size[2 + axis] != input.size[2 + axis]) return false;
  return g.groups == 1 && spatial_size(weight) == 1;
}

// With a channel to a group, products are one column wide, so these vectorise across groups instead.
template <class T>
LB_INLINE void add_products(T* sums, const T* a, const T* b, i64 count) {
  i64 i = 0;
  for (constexpr AllLanes all; i + kLanes <= count; i += kLanes)
    store(sums + i, mul_add(load(a + i, all), load(b + i, all), load(sums + i, all)), all);
  for (; i < count; ++i) sums[i] = mul_add(a[i], b[i], sums[i]);
}

template <class T>
void convolve_depthwise(lb_host* host, int threads, View<T, 5> out, const Window<T>& window, const T* ordered,
                        const T* bias) {
  const i64 channels = out.size[1], taps = window.taps();
  const Scratch<T> by_tap(host, taps * channels);
  copy_matrix<T>(by_tap, channels, {ordered, 1, taps}, taps, channels);
  parallel_for(host, threads, out.size[0] * spatial_size(out), 1, [&](i64 begin, i64 end, int) {
    for (i64 pixel = begin; pixel < end; ++pixel) {
      T* sums = out.data + pixel * channels;
      bias ? memcpy(sums, bias, channels * sizeof(T)) : memset(sums, 0, channels * sizeof(T));
      window.for_taps(pixel, [&](i64 tap, const T* from) LB_LAMBDA {
        if (from) add_products<T>(sums, from, by_tap + tap * channels, channels);
      });
    }
  });
}

// Adds the share of pixels [begin, end) to sums[tap, channel].
template <class T>
void add_depthwise_gradient(T* sums, const Window<T>& window, const T* grad_out, i64 begin, i64 end) {
  const i64 channels = window.input.size[1];
  for (i64 pixel = begin; pixel < end; ++pixel) {
    window.for_taps(pixel, [&](i64 tap, const T* from) LB_LAMBDA {
      if (from) add_products(sums + tap * channels, from, grad_out + pixel * channels, channels);
    });
  }
}

}  // namespace

template <class T>
void detail::order_weights(lb_host* host, T* ordered, View<const T, 5> weight, const ConvolutionGeometry& geometry) {
  const i64 groups = geometry.groups, taps = spatial_size(weight), *size = weight.size, *stride = weight.stride;
  const bool transposed = geometry.transposed;
  const i64 inputs = transposed ? size[0] / groups : size[1], outputs = transposed ? size[1] * groups : size[0];
  // Spatial dimensions that follow each other in memory are copied as one.
  i64 run = size[4], run_stride = stride[4];
  for (int axis = 3; axis >= 2 && (run == 1 || size[axis] == 1 || stride[axis] == run * run_stride); --axis) {
    if (run == 1) run_stride = stride[axis];
    run *= size[axis];
  }
  parallel_for(host, threads_for(host, double(outputs) * taps * inputs), outputs, 1, [&](i64 begin, i64 end, int) {
    for (i64 o = begin; o < end; ++o) {
      const i64 filter = transposed ? o / size[1] * inputs * stride[0] + o % size[1] * stride[1] : o * stride[0];
      for (i64 tap = 0; tap < taps; tap += run) {
        const i64 line = tap / size[4], start = filter + line / size[3] * stride[2] + line % size[3] * stride[3];
        copy_matrix<T>(ordered + (o * taps + tap) * inputs, inputs,
                      {weight.data + start, run_stride, stride[transposed ? 0 : 1]}, run, inputs);
      }
    }
  });
}

template <class T>
void convolution(lb_host* host, View<T, 5> out, View<const T, 5> input, View<const T, 5> weight,
                 const T* bias, const ConvolutionGeometry& geometry, WeightCache* frozen) {
  const i64 pixels = out.size[0] * spatial_size(out), inputs = input.size[1], outputs = out.size[1];
  if (pixels == 0 || outputs == 0) return;
  if (is_pointwise(out, input, weight, geometry)) {
    const int in_axis = geometry.transposed ? 0 : 1;
    return matmul<T>(host, {out.data, {1, pixels, outputs}, {0, outputs, 1}},
                     {input.data, {1, pixels, inputs}, {0, inputs, 1}},
                     {weight.data, {1, inputs, outputs}, {0, weight.stride[in_axis], weight.stride[1 - in_axis]}},
                     bias, frozen);
  }
  if constexpr (kSame<T, f32>)
    if (detail::convolve_in_xnnpack(host, out, input, weight, bias, geometry, frozen)) return;

  const Window<T> window{input, out.size + 2, weight.size + 2, geometry, geometry.transposed};
  const i64 groups = geometry.groups, depth = window.taps() * inputs / groups, columns = outputs / groups;
  const Scratch<T> ordered(host, outputs * depth);
  detail::order_weights<T>(host, ordered, weight, geometry);
  const int threads = threads_for(host, double(pixels) * depth * (outputs / 8. + groups));
  if (inputs == groups && outputs == groups && groups > 1)
    return convolve_depthwise<T>(host, threads, out, window, ordered, bias);

  const i64 workspace = gemm::workspace_size<T>(columns, depth);
  const i64 own_size = ceil_div(workspace + lesser(pixels, kTilePixels) * depth, kLanes) * kLanes;
  const Scratch<T> scratch(host, threads * own_size);
  parallel_for(host, threads, pixels, 1, [&](i64 begin, i64 end, int thread) {
    T *own = scratch + thread * own_size, *rows = own + workspace;
    for (i64 first = begin; first < end; first += kTilePixels) {
      const i64 count = lesser(kTilePixels, end - first);
      for (i64 group = 0; group < groups; ++group) {
        const i64 column = group * columns;
        window.unfold(rows, first, count, group);
        gemm::multiply<T>({count, columns, depth, out.data + first * outputs + column, outputs, {rows, depth, 1},
                           {ordered + column * depth, 1, depth}, bias ? bias + column : nullptr, 0}, own);
      }
    }
  });
}

template <class T>
void convolution_weight_gradient(lb_host* host, View<T, 5> grad_weight, View<const T, 5> grad_out,
                                 View<const T, 5> input, const ConvolutionGeometry& geometry) {
  // A transposed convolution has the weight gradient of the ordinary one that maps its output to its input.
  const View<const T, 5>& gradient = geometry.transposed ? input : grad_out;
  const Window<T> window{geometry.transposed ? grad_out : input, gradient.size + 2, grad_weight.size + 2,
                         geometry, false};
  const i64 pixels = gradient.size[0] * spatial_size(gradient), groups = geometry.groups, taps = window.taps();
  const i64 outputs = grad_weight.size[0], inputs = grad_weight.size[1], depth = taps * inputs;
  const i64 size = outputs * depth, filters = outputs / groups;
  if (size == 0) return;
  const bool depthwise = inputs == 1 && filters == 1 && groups > 1;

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
      return copy_matrix<T>(grad_weight.data + begin * taps, taps, {sums + begin, 1, outputs}, end - begin, taps);
    for (i64 o = begin; o < end; ++o)
      copy_matrix<T>(grad_weight.data + o * depth, taps, {sums + o * depth, 1, inputs}, inputs, taps);
  });
}

#define LB_INSTANTIATE(T)                                                                              \
  template void detail::order_weights(lb_host*, T*, View<const T, 5>, const ConvolutionGeometry&);     \
  template void convolution(lb_host*, View<T, 5>, View<const T, 5>, View<const T, 5>, const T*,        \
                            const ConvolutionGeometry&, WeightCache*);                                 \
  template void convolution_weight_gradient(lb_host*, View<T, 5>, View<const T, 5>, View<const T, 5>,  \
                                            const ConvolutionGeometry&);
LB_INSTANTIATE(f32)
LB_INSTANTIATE(f64)

}  // namespace lb
