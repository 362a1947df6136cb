// Convolution as matrix products, in which a row holds everything that one output pixel reads.
#include "latebind/kernels/convolution/convolution.h"

#include "latebind/kernels/convolution/convolution_window.h"
#include "latebind/kernels/convolution/convolution_winograd.h"
#include "latebind/kernels/convolution/convolution_xnnpack.h"
#include "latebind/kernels/products/matmul.h"
#include "latebind/kernels/products/matmul_xnnpack.h"
#include "latebind/program/loops.h"
#include "latebind/program/tasks.h"

namespace lb {
namespace {

using namespace detail;

constexpr i64 kTilePixels = 96;

template <class T>
struct Tap {
  const T *channels, *weights;
};

// The results of `count` pixels of a depthwise convolution, whose inputs are `step` apart.
template <class T>
void sum_taps(T* out, i64 count, i64 channels, i64 step, const Tap<T>* taps, const Tap<T>* end,
              const T* bias) {
  constexpr int kPixels = 6;  // these share each load of a weight, and do not wait for each other's sums
  for_lanes(0, channels, [&](i64 channel, auto lanes) LB_LAMBDA {
    const Vec<T> start = bias ? load(bias + channel, lanes) : Vec<T>(0);
    const auto sum = [&](i64 pixel, auto& sums) LB_LAMBDA {
      LB_UNROLL for (Vec<T>& each : sums) each = start;
      for (const Tap<T>* tap = taps; tap < end; ++tap) {
        const Vec<T> weight = load(tap->weights + channel, lanes);
        const T* from = tap->channels + pixel * step + channel;
        LB_UNROLL for (Vec<T>& each : sums) each = mul_add(load(from, lanes), weight, each), from += step;
      }
      LB_UNROLL for (Vec<T>& each : sums) store(out + pixel++ * channels + channel, each, lanes);
    };
    Vec<T> several[kPixels], one[1];
    if (count < kPixels) for (i64 at = 0; at < count; ++at) sum(at, one);
    else for (i64 at = 0; at < count; at += kPixels) sum(lesser(at, count - kPixels), several);
  });
}

template <class T>
struct Convolution {
  lb_host* host;
  View<T, 5> out;
  View<const T, 5> input, weight;
  const T* bias;
  const ConvolutionGeometry& geometry;
  const Epilogue& epilogue;
  const i64 pixels = out.size[0] * spatial_size(out), inputs = input.size[1], outputs = out.size[1];
  const i64 groups = geometry.groups, taps = spatial_size(weight), depth = taps * inputs / groups;

  void run(WeightCache* frozen) const {
    if (pixels == 0 || outputs == 0) return;
    if (is_pointwise()) {
      const int axis = geometry.transposed ? 0 : 1;
      return matmul<T>(host, {out.data, {1, pixels, outputs}, {0, outputs, 1}},
                       {input.data, {1, pixels, inputs}, {0, inputs, 1}},
                       {weight.data, {1, inputs, outputs}, {0, weight.stride[axis], weight.stride[1 - axis]}},
                       bias, frozen, epilogue);
    }
    if constexpr (kSame<T, f32>) {
      if constexpr (kFloatsInXnnpack)
        if (frozen && convolve_in_xnnpack(host, out, input, weight, bias, geometry, *frozen, epilogue))
          return;
      if (suits_winograd(out, weight, geometry, frozen)) {
        if (convolve_by_winograd(host, out, input, weight, bias, geometry, frozen, epilogue)) return;
        frozen = nullptr;  // the cache keeps Winograd's filters
      }
    }
    if (frozen) {
      const ConvolutionKey<T> key(weight, bias, geometry, 0);
      return run_with(frozen->array<T>(key, arranged_size(), [&](T* to) { arrange(to); })->elements);
    }
    const Scratch<T> arranged(host, arranged_size());
    arrange(arranged);
    run_with(arranged);
  }

  bool depthwise() const { return is_depthwise(inputs, outputs, groups); }

  i64 arranged_size() const {
    if (depthwise()) return taps * outputs;
    if (folds()) return gemm::packed_size<T>(taps * outputs, inputs);
    return groups * gemm::packed_size<T>(outputs / groups, depth);
  }

  // Lays the weights out as `run_with` reads them.
  void arrange(T* to) const {
    if (depthwise()) return order_weights<T>(host, to, weight, geometry, true);
    if (folds()) {
      const Scratch<T> ordered(host, outputs * depth);
      order_weights<T>(host, ordered, weight, geometry, true);
      return gemm::pack<T>(to, {ordered, 1, inputs}, inputs, taps * outputs);
    }
    constexpr i64 width = gemm::kPanelWidth<T>;
    const i64 filters = outputs / groups, panels = ceil_div(filters, width);
    const int threads = threads_for(host, double(outputs) * depth);
    const Workspaces<T> spare(host, threads, depth * width);
    share_tasks(host, threads, groups * panels, [&](i64 panel, int thread) {
      const i64 column = panel % panels * width;
      pack_filters(to + panel * width * depth, filters_of(panel / panels), column,
                   lesser(width, filters - column), spare[thread]);
    });
  }

  // One group's weights as [output channel, input channel, ...].
  View<const T, 5> filters_of(i64 group) const {
    View<const T, 5> own = weight;
    own.size[0] /= groups, own.data += group * own.size[0] * own.stride[0];
    if (geometry.transposed) {
      own.size[1] = own.size[0], own.size[0] = weight.size[1];
      own.stride[0] = weight.stride[1], own.stride[1] = weight.stride[0];
    }
    return own;
  }

  void run_with(const T* arranged) const {
    if (depthwise()) run_depthwise(arranged);
    else if (folds()) multiply_and_fold(arranged);
    else unfold_and_multiply(arranged);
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

  void start_with_bias(T* pixel) const {
    bias ? memcpy(pixel, bias, outputs * sizeof(T)) : memset(pixel, 0, outputs * sizeof(T));
  }

  // Each thread unfolds the pixels that it multiplies, so they never leave its cache.
  void unfold_and_multiply(const T* panels) const {
    const i64 filters = outputs / groups, group_size = gemm::packed_size<T>(filters, depth);
    const int threads =
        threads_for(host, groups * (gemm::work_of(pixels, filters, depth) + pixels * (depth + 16.)));
    // Narrow layers spend as long unfolding as multiplying, and do both in L1.
    const i64 most_rows = filters * depth <= 4096 ? kTilePixels : 2 * kTilePixels;
    auto blocks = gemm::Blocks::of_panels<T>(pixels, filters, depth, threads, gemm::kLeastRowsToRead);
    if (blocks.rows > most_rows) blocks = {pixels, filters, most_rows, filters};
    const Workspaces<T> spaces(host, threads, blocks.rows * depth);
    share_tasks(host, threads, blocks.count * groups, [&](i64 task, int thread) {
      const i64 unfolding = task / blocks.across, group = unfolding % groups;
      Block block = blocks[unfolding / groups * blocks.across + task % blocks.across];
      if (spaces.turns_to(thread, unfolding)) window().unfold(spaces[thread], block.row, block.rows, group);
      const auto b = gemm::as_packed(panels + group * group_size, depth).from(0, block.column);
      block.column += group * filters;
      T* to = out.data + block.row * outputs + block.column;
      const gemm::Product<T> product{block.rows, block.columns, depth, to, outputs,
                                     {spaces[thread], depth, 1}, b, bias ? bias + block.column : nullptr,
                                     0, true};
      gemm::multiply<T>(product, nullptr);
      epilogue.apply(out.data, outputs, block);
    });
  }

  // Computes what each input pixel gives through each tap, and adds those up, a row of the output at a time.
  void multiply_and_fold(const T* panels) const {
    const i64 images = out.size[0], area = spatial_size(input), columns = taps * outputs;
    const i64 chunk = lesser(images, greater(1, host->threads * 65536 / greater(1, area * columns)));
    const Scratch<T> terms(host, chunk * area * columns);
    Window<T> over_terms = window();
    over_terms.input.data = terms, over_terms.input.size[1] = columns;
    for (i64 first = 0; first < images; first += chunk) {
      const i64 count = lesser(chunk, images - first);
      const gemm::Product<T> product{count * area, columns, inputs, terms, columns,
                                     {input.data + first * area * inputs, inputs, 1},
                                     gemm::as_packed(panels, inputs), nullptr, 0, true};
      gemm::multiply_in_threads<T>(host, {product, 1, 0, 0}, {});
      const int threads = threads_for(host, double(count) * area * columns);
      parallel_for(host, threads, count * out.size[2] * out.size[3], 1, [&](i64 begin, i64 end, int) {
        for (i64 row = begin; row < end; ++row) {
          const Pixel start(out.size + 2, row * out.size[4]);
          const i64 pixel = first * spatial_size(out) + start.index;
          fold_row(out.data + pixel * outputs, start, over_terms);
          epilogue.apply(out.data, outputs, {pixel, out.size[4], 0, outputs});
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

  // Products are one column wide, so they are vectorised across the groups instead.
  void run_depthwise(const T* by_tap) const {
    const int threads = threads_for(host, double(pixels) * taps * outputs / 2);
    const i64 width = out.size[4], stride = geometry.stride[2], padding = geometry.padding[2];
    const i64 last_left = window().last_whole_left();
    const Workspaces<Tap<T>> spaces(host, threads, taps);
    const gemm::Blocks blocks{pixels, outputs, greater(16, 16384 / outputs), outputs};
    share_tasks(host, threads, blocks.count, [&](i64 task, int thread) {
      const Block block = blocks[task];
      for (i64 first = block.row, count; first < block.row + block.rows; first += count) {
        // Pixels whose windows lie inside the line use the same taps.
        const Pixel pixel(out.size + 2, first);
        const i64 left = pixel.x * stride - padding;
        const bool inside = !geometry.transposed && left >= 0 && left <= last_left;
        count = inside ? lesser((last_left - left) / stride + 1, width - pixel.x) : 1;
        count = lesser(count, block.row + block.rows - first);
        Tap<T>*const listed = spaces[thread], *end = listed;
        window().for_taps(pixel, [&](i64 tap, const T* from) LB_LAMBDA {
          *end++ = {from, by_tap + tap * outputs};
        });
        sum_taps<T>(out.data + first * outputs, count, outputs, stride * outputs, listed, end, bias);
      }
      epilogue.apply(out.data, outputs, block);
    });
  }
};

}  // namespace

template <class T>
void convolution(lb_host* host, View<T, 5> out, View<const T, 5> input, View<const T, 5> weight,
                 const T* bias, const ConvolutionGeometry& geometry, WeightCache* frozen,
                 const Epilogue& epilogue) {
  Convolution<T>{host, out, input, weight, bias, geometry, epilogue}.run(frozen);
}

#define LB_INSTANTIATE(T)                                                                       \
  template void convolution(lb_host*, View<T, 5>, View<const T, 5>, View<const T, 5>, const T*, \
                            const ConvolutionGeometry&, WeightCache*, const Epilogue&);
LB_FOR_FLOATS(LB_INSTANTIATE)

}  // namespace lb
