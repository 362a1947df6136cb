// Threads share an image by bands of lines: rows in two dimensions, pixels in one. An operator's padding is
// fixed when it is made, so it has none along that axis, and a band that needs some is copied with zeros.
// XNNPACK allocates whenever an operator's input changes size, so all bands have one height at any batch.
#include "latebind/kernels/convolution/convolution_xnnpack.h"

#include "latebind/kernels/convolution/convolution_window.h"
#include "latebind/kernels/products/matmul_xnnpack.h"

#if LB_FLOATS_IN_XNNPACK
#include "latebind/kernels/xnnpack.h"

namespace lb::detail {
namespace {

constexpr int kHeight = 1, kWidth = 2;

struct PackedConvolution : WeightCache::Entry {
  xnnpack::OperatorPool pool;
};

// The input lines from which some output lines are computed. They may lie outside the image.
struct Band {
  i64 first, lines;
  i64 produced, skipped;  // a transposed convolution also yields incomplete lines around those wanted
};

struct BandedConvolution {
  const xnnpack::Api& api;
  View<f32, 5> out;
  View<const f32, 5> input, weight;
  const f32* bias;
  const ConvolutionGeometry& geometry;
  const Epilogue& epilogue;
  int axis;
  i64 extra_width;  // output padding

  i64 in_line() const { return input.size[1] * (axis == kHeight ? input.size[4] : 1); }
  i64 out_line() const { return out.size[1] * (axis == kHeight ? out.size[4] : 1); }

  Band band(i64 begin, i64 end) const {
    const i64 stride = geometry.stride[axis], padding = geometry.padding[axis];
    const i64 reach = (weight.size[2 + axis] - 1) * geometry.dilation[axis];
    if (!geometry.transposed)
      return {begin * stride - padding, (end - begin - 1) * stride + reach + 1, end - begin, 0};
    const i64 low = begin + padding, high = end - 1 + padding;
    // Lines before the image are counted too, so that bands which start a stride apart are alike.
    const auto first_reaching = [&](i64 line) {
      return ceil_div(line - reach + reach * stride, stride) - reach;
    };
    const i64 first = lesser(low / stride, first_reaching(low));
    const i64 last = greater(high / stride, first_reaching(high));
    return {first, last - first + 1, (last - first) * stride + reach + 1, low - first * stride};
  }

  // Without a host, `weight` is not read: the pool has packed it already.
  auto creator(xnnpack::OperatorPool& pool, lb_host* host) const {
    return [this, &pool, host](xnnpack::WeightStore* store, xnnpack::Operator* made) {
      const i64 inputs = input.size[1], outputs = out.size[1], groups = geometry.groups;
      const HeapArray<f32> ordered(outputs * weight.size[3] * weight.size[4] * inputs / groups);
      const HeapArray<f32> shift(outputs);
      if (!pool.is_packed()) {
        order_weights<f32>(host, ordered, weight, geometry);
        for (i64 i = 0; i < outputs; ++i) shift[i] = bias ? bias[i] : 0;
      }
      const bool flat = axis == kWidth;
      const uint32_t side = flat ? 0 : geometry.padding[kWidth];
      return (geometry.transposed ? api.create_deconvolution2d_nhwc_f32 : api.create_convolution2d_nhwc_f32)(
          0, side, 0, side, weight.size[3], weight.size[4], flat ? 1 : geometry.stride[kHeight],
          geometry.stride[kWidth], flat ? 1 : geometry.dilation[kHeight], geometry.dilation[kWidth], groups,
          inputs / groups, outputs / groups, inputs, outputs, ordered, shift, -xnnpack::kUnbounded,
          xnnpack::kUnbounded, 0, store, made);
    };
  }

  void run(xnnpack::Operator op, const Band& band, const f32* from, f32* to) const {
    const size_t height = axis == kHeight ? band.lines : 1;
    const size_t width = axis == kHeight ? input.size[4] : band.lines;
    size_t out_height, out_width, workspace = 0;
    if (geometry.transposed) {
      xnnpack::check(api.reshape_deconvolution2d_nhwc_f32(op, 1, height, width, 0, extra_width, &out_height,
                                                          &out_width, nullptr));
      xnnpack::check(api.setup_deconvolution2d_nhwc_f32(op, from, to));
    } else {
      xnnpack::check(api.reshape_convolution2d_nhwc_f32(op, 1, height, width, &workspace, &out_height,
                                                        &out_width, nullptr));
      xnnpack::check(api.setup_convolution2d_nhwc_f32(op, nullptr, from, to));
    }
    if (workspace || i64(out_height * out_width) * out.size[1] != band.produced * out_line())
      fail(LB_RUNTIME_ERROR, "the size of a convolution's result does not match its geometry");
    xnnpack::check(api.run_operator(op, nullptr));
  }

  // Computes the band of one image that starts at line `begin`, and keeps the lines that exist.
  void compute(xnnpack::Operator op, i64 image, i64 begin, i64 height, f32* padded, f32* produced) const {
    const Band needed = band(begin, begin + height);
    const i64 kept = lesser(height, out.size[2 + axis] - begin);
    const i64 lines = input.size[2 + axis], line = in_line();
    const i64 first = greater(0, needed.first), last = lesser(lines, needed.first + needed.lines);
    const f32* from = input.data + (image * lines + first) * line;
    const i64 following = ((input.size[0] - image) * lines - last) * line * i64(sizeof(f32));
    if (last - first != needed.lines || following < xnnpack::kOverRead) {
      const i64 present = greater(0, last - first), before = lesser(first - needed.first, needed.lines);
      memset(padded, 0, before * line * sizeof(f32));
      memcpy(padded + before * line, from, present * line * sizeof(f32));
      memset(padded + (before + present) * line, 0, (needed.lines - before - present) * line * sizeof(f32));
      from = padded;
    }
    const i64 start = (image * out.size[2 + axis] + begin) * out_line(), outputs = out.size[1];
    const bool is_direct = needed.produced == kept;
    run(op, needed, from, is_direct ? out.data + start : produced);
    if (!is_direct)
      memcpy(out.data + start, produced + needed.skipped * out_line(), kept * out_line() * sizeof(f32));
    epilogue.apply(out.data, outputs, {start / outputs, kept * out_line() / outputs, 0, outputs});
  }

  void compute_all(lb_host* host, xnnpack::OperatorPool& pool) const {
    const i64 images = out.size[0], lines = out.size[2 + axis];
    const double weights = double(weight.size[0]) * weight.size[1] * weight.size[3] * weight.size[4];
    const i64 pixels = geometry.transposed ? input.size[3] * input.size[4] : out.size[3] * out.size[4];
    const int threads = threads_for(host, double(images) * pixels * (weights / 8 + 16));

    // Bands are small enough to stay in cache, and so many that they share out evenly.
    constexpr i64 kBandElements = 32768, kLeastLines = 8;
    const i64 most_lines = greater(kLeastLines, kBandElements / greater(in_line(), out_line()));
    const int for_one_image = threads_for(host, pixels * (weights / 8 + 16));
    const i64 wanted = ceil_div(lines, most_lines * for_one_image) * for_one_image;
    const i64 height =
        gemm::even_block(lines, ceil_div(lines, wanted), geometry.transposed ? geometry.stride[axis] : 1);
    const i64 bands = ceil_div(lines, height);

    const Band typical = band(0, height);
    const i64 produced_size = typical.produced * out_line();
    const i64 own_size = typical.lines * in_line() + produced_size + LB_SCRATCH_PADDING;
    const Scratch<f32> scratch(host, threads * own_size);

    // The first copy packs the weights, while the host's threads are free to help.
    pool.stock(host->threads, api, creator(pool, host),
               [&](xnnpack::Operator op) { compute(op, 0, 0, height, scratch + produced_size, scratch); });
    parallel_for(host, threads, bands * images, 1, [&](i64 begin, i64 end, int thread) {
      const xnnpack::OperatorPool::Loan op(pool, api, creator(pool, nullptr));
      f32* own = scratch + thread * own_size;
      for (i64 task = begin; task < end; ++task)
        compute(op, task / bands, task % bands * height, height, own + produced_size, own);
    });
  }
};

}  // namespace

bool convolve_in_xnnpack(lb_host* host, View<f32, 5> out, View<const f32, 5> input, View<const f32, 5> weight,
                         const f32* bias, const ConvolutionGeometry& geometry, WeightCache& cache,
                         const Epilogue& epilogue) {
  const auto is_unused = [&](int axis) {
    return input.size[2 + axis] == 1 && out.size[2 + axis] == 1 && weight.size[2 + axis] == 1 &&
           geometry.padding[axis] == 0;
  };
  if (!is_unused(0) || input.size[1] == 0 || input.size[3] == 0 || input.size[4] == 0) return false;
  const int axis = is_unused(kHeight) ? kWidth : kHeight;
  i64 extra_width = 0;
  if (geometry.transposed && axis == kHeight) {
    extra_width = out.size[4] + 2 * geometry.padding[kWidth] - 1 -
                  (input.size[4] - 1) * geometry.stride[kWidth] -
                  (weight.size[4] - 1) * geometry.dilation[kWidth];
    if (extra_width < 0 || extra_width >= geometry.stride[kWidth]) return false;
  }

  const ConvolutionKey<f32> key(weight, bias, geometry, axis);
  const auto packed = cache.get<PackedConvolution>(key, [] { return new PackedConvolution; });
  const xnnpack::Api& api = xnnpack::require(host);
  const BandedConvolution banded{api, out, input, weight, bias, geometry, epilogue, axis, extra_width};
  banded.compute_all(host, packed->pool);
  return true;
}

}  // namespace lb::detail
#endif
