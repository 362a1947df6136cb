// Convolution as matrix products, in which a row holds everything that one output pixel reads.
#include "latebind/convolution.h"

#include "latebind/convolution_window.h"
#include "latebind/convolution_xnnpack.h"
#include "latebind/gemm.h"
#include "latebind/matmul.h"

namespace lb {
namespace {

using namespace detail;

constexpr i64 kTilePixels = 96;

// On x86, XNNPACK's convolution runs at under half the speed of a matrix product, its own included.
#ifdef __x86_64__
constexpr bool kPrefersMatmul = true;
#else
constexpr bool kPrefersMatmul = false;
#endif

template <class T>
struct OrderedWeights : WeightCache::Entry {
  explicit OrderedWeights(i64 count) : ordered(count) {}
  HeapArray<T> ordered;
  WeightCache packed;
};

template <class T>
struct Convolution {
  lb_host* host;
  View<T, 5> out;
  View<const T, 5> input, weight;
  const T* bias;
  const ConvolutionGeometry& geometry;
  const i64 pixels = out.size[0] * spatial_size(out), inputs = input.size[1], outputs = out.size[1];
  const i64 groups = geometry.groups, taps = spatial_size(weight), depth = taps * inputs / groups;

  void run(WeightCache* frozen) const {
    if (pixels == 0 || outputs == 0) return;
    if (is_pointwise()) {
      const int axis = geometry.transposed ? 0 : 1;
      return multiply(out.data, input.data, pixels, inputs, outputs,
                      {weight.data, weight.stride[axis], weight.stride[1 - axis]}, bias, frozen);
    }
    if constexpr (kSame<T, f32>) {
      const bool as_matmul = kPrefersMatmul && groups == 1;
      if (!as_matmul && convolve_in_xnnpack(host, out, input, weight, bias, geometry, frozen)) return;
    }

    const bool depthwise = is_depthwise(inputs, outputs, groups), taps_first = depthwise || folds();
    if (frozen && groups == 1) {
      const auto entry = frozen->get<OrderedWeights<T>>(ConvolutionKey<T>(weight, bias, geometry, 0), [&] {
        auto* made = new OrderedWeights<T>(outputs * depth);
        order_weights<T>(host, made->ordered, weight, geometry, taps_first);
        return made;
      });
      return run_ungrouped(entry->ordered, &entry->packed);
    }
    const Scratch<T> ordered(host, outputs * depth);
    order_weights<T>(host, ordered, weight, geometry, taps_first);
    if (groups == 1) run_ungrouped(ordered, nullptr);
    else if (depthwise) run_depthwise(ordered);
    else run_grouped(ordered);
  }

  Window<T> window() const { return {input, out.size + 2, weight.size + 2, geometry, geometry.transposed}; }

  bool is_pointwise() const {
    for (int axis = 0; axis < 3; ++axis)
      if (geometry.stride[axis] != 1 || geometry.padding[axis] || out.size[2 + axis] != input.size[2 + axis])
        return false;
    return groups == 1 && taps == 1;
  }

  // The unfolded rows of a strided transposed convolution would be mostly zeros.
  bool folds() const {
    return geometry.transposed && groups == 1 &&
           geometry.stride[0] * geometry.stride[1] * geometry.stride[2] > 1;
  }

  void multiply(T* to, const T* rows, i64 m, i64 k, i64 n, Matrix<T> b, const T* shift,
                WeightCache* frozen) const {
    matmul<T>(host, {to, {1, m, n}, {0, n, 1}}, {rows, {1, m, k}, {0, k, 1}},
              {b.data, {1, k, n}, {0, b.row_stride, b.column_stride}}, shift, frozen);
  }

  void start_with_bias(T* pixel) const {
    bias ? memcpy(pixel, bias, outputs * sizeof(T)) : memset(pixel, 0, outputs * sizeof(T));
  }

  void run_ungrouped(const T* ordered, WeightCache* packed) const {
    if (folds()) return multiply_and_fold(ordered, packed);
    // Each thread's rows fit in its L2 cache, unless there would be too few to repay packing the weights.
    const i64 most = host->threads * greater(2 * kTilePixels, 49152 / greater(1, depth));
    const i64 chunk = ceil_div(pixels, ceil_div(pixels, most));
    const Scratch<T> rows(host, chunk * depth);
    for (i64 first = 0; first < pixels; first += chunk) {
      const i64 count = lesser(chunk, pixels - first);
      parallel_for(host, threads_for(host, count * (depth + 20.)), count, 1, [&](i64 begin, i64 end, int) {
        window().unfold(rows + begin * depth, first + begin, end - begin, 0);
      });
      multiply(out.data + first * outputs, rows, count, depth, outputs, {ordered, 1, depth}, bias, packed);
    }
  }

  // Computes what each input pixel gives through each tap, and adds those up, a row of the output at a time.
  void multiply_and_fold(const T* ordered, WeightCache* packed) const {
    const i64 images = out.size[0], area = spatial_size(input), columns = taps * outputs;
    const i64 chunk = lesser(images, greater(1, host->threads * 65536 / greater(1, area * columns)));
    const Scratch<T> terms(host, chunk * area * columns);
    Window<T> over_terms = window();
    over_terms.input.data = terms, over_terms.input.size[1] = columns;
    for (i64 first = 0; first < images; first += chunk) {
      const i64 count = lesser(chunk, images - first);
      multiply(terms, input.data + first * area * inputs, count * area, inputs, columns, {ordered, 1, inputs},
               nullptr, packed);
      const int threads = threads_for(host, double(count) * area * columns);
      parallel_for(host, threads, count * out.size[2] * out.size[3], 1, [&](i64 begin, i64 end, int) {
        for (i64 row = begin; row < end; ++row) {
          const Pixel start(out.size + 2, row * out.size[4]);
          fold_row(out.data + (first * spatial_size(out) + start.index) * outputs, start, over_terms);
        }
      });
    }
  }

  void fold_row(T* row, const Pixel& start, const Window<T>& over_terms) const {
    const i64 width = out.size[4], channels = outputs, columns = taps * channels;
    for (i64 x = 0; x < width; ++x) start_with_bias(row + x * channels);
    over_terms.for_rows(start, [&](i64 tap, const T* terms) {
      for (i64 source = 0; terms && source < input.size[4]; ++source) {
        for (i64 k = 0; k < weight.size[4]; ++k) {
          const i64 x = source * geometry.stride[2] + k * geometry.dilation[2] - geometry.padding[2];
          if (x < 0 || x >= width) continue;
          T* to = row + x * channels;
          const T* from = terms + source * columns + (tap + k) * channels;
          i64 i = 0;
          for (constexpr AllLanes all; i + kLanes <= channels; i += kLanes)
            store(to + i, load(to + i, all) + load(from + i, all), all);
          for (; i < channels; ++i) to[i] += from[i];
        }
      }
    });
  }

  void run_depthwise(const T* by_tap) const {
    const int threads = threads_for(host, double(pixels) * taps * outputs);
    parallel_for(host, threads, pixels, 1, [&](i64 begin, i64 end, int) {
      const Window<T> taps_of = window();
      for (Pixel pixel(out.size + 2, begin); pixel.index < end; ++pixel) {
        T* sums = out.data + pixel.index * outputs;
        start_with_bias(sums);
        taps_of.for_taps(pixel, [&](i64 tap, const T* from) LB_LAMBDA {
          add_products<T>(sums, from, by_tap + tap * outputs, outputs);
        });
      }
    });
  }

  void run_grouped(const T* ordered) const {
    const i64 filters = outputs / groups, workspace = gemm::workspace_size<T>(filters, depth);
    const i64 own_size = ceil_div(workspace + lesser(pixels, kTilePixels) * depth, kLanes) * kLanes;
    const int threads = threads_for(host, double(pixels) * depth * (outputs / 8. + groups));
    const Scratch<T> scratch(host, threads * own_size);
    parallel_for(host, threads, pixels, 1, [&](i64 begin, i64 end, int thread) {
      T *own = scratch + thread * own_size, *rows = own + workspace;
      for (i64 first = begin; first < end; first += kTilePixels) {
        const i64 count = lesser(kTilePixels, end - first);
        for (i64 group = 0, column = 0; group < groups; ++group, column += filters) {
          window().unfold(rows, first, count, group);
          const gemm::Product<T> product{count, filters, depth, out.data + first * outputs + column, outputs,
                                         {rows, depth, 1}, {ordered + column * depth, 1, depth},
                                         bias ? bias + column : nullptr, 0};
          gemm::multiply(product, own);
        }
      }
    });
  }
};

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
void convolution(lb_host* host, View<T, 5> out, View<const T, 5> input, View<const T, 5> weight,
                 const T* bias, const ConvolutionGeometry& geometry, WeightCache* frozen) {
  Convolution<T>{host, out, input, weight, bias, geometry}.run(frozen);
}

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

#define LB_INSTANTIATE(T)                                                                              \
  template void convolution(lb_host*, View<T, 5>, View<const T, 5>, View<const T, 5>, const T*,        \
                            const ConvolutionGeometry&, WeightCache*);                                 \
  template void convolution_weight_gradient(lb_host*, View<T, 5>, View<const T, 5>, View<const T, 5>,  \
                                            const ConvolutionGeometry&);
LB_INSTANTIATE(f32)
LB_INSTANTIATE(f64)

}  // namespace lb
