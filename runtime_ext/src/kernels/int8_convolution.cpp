#include "latebind/kernels/int8/int8_convolution.h"

#include "latebind/kernels/int8/int8_layer.h"
#include "latebind/kernels/int8/int8_linear.h"

namespace lb::int8 {
namespace {

// Images are cut into bands of rows or, with one row, of pixels. Each band is copied with its padding and has
// one size whatever the batch, since XNNPACK allocates whenever the size of its input changes.
struct Bands {
  int axis;
  i64 count;  // in one image
  i64 in_size[2], out_size[2];

  Bands(const lb_host* host, const Layer& l, bool in_integers) : axis(l.out_size[0] == 1) {
    constexpr i64 kBandBytes = 65536, kLeastPixels = 48;
    const i64 total = l.out_size[axis], across = l.out_size[1 - axis];
    const i64 line_bytes = across * greater(l.inputs(), l.outputs() * (in_integers ? 1 : sizeof(f32)));
    const i64 threads = threads_for(host, l.work(total * across));
    const i64 most_lines = greater(ceil_div(kLeastPixels, across), kBandBytes / line_bytes);
    out_size[axis] = ceil_div(total, ceil_div(ceil_div(total, most_lines), threads) * threads);
    out_size[1 - axis] = across;
    count = ceil_div(total, out_size[axis]);
    for (int dim = 0; dim < 2; ++dim)
      in_size[dim] = (out_size[dim] - 1) * l.geometry.stride[dim] +
                     (l.weight.size[2 + dim] - 1) * l.geometry.dilation[dim] + 1;
  }

  void copy(const Layer& l, i64 sample, i64 band, i8* to) const {
    i64 first[2] = {-l.geometry.padding[0], -l.geometry.padding[1]};
    first[axis] += band * out_size[axis] * l.geometry.stride[axis];
    const i64 pixel = l.inputs(), before = lesser(in_size[1], greater(0, -first[1]));
    const i64 inside = greater(0, lesser(l.in_size[1], first[1] + in_size[1]) - greater(0, first[1]));
    const int zero = l.of_input.zero[sample];
    for (i64 y = first[0]; y < first[0] + in_size[0]; ++y, to += in_size[1] * pixel) {
      const i64 present = y >= 0 && y < l.in_size[0] ? inside : 0;
      const i64 from = (sample * l.in_size[0] + y) * l.in_size[1] + first[1] + before;
      memset(to, zero, before * pixel);
      if (present) memcpy(to + before * pixel, l.input + from * pixel, present * pixel);
      memset(to + (before + present) * pixel, zero, (in_size[1] - before - present) * pixel);
    }
  }

  // Kernels round the channels of each tap up to 4 or 8, so with very few it pays to lay each window out
  // whole.
  static bool unfolds(const Layer& l) {
    return l.inputs() <= 4 && l.geometry.groups == 1 && l.geometry.dilation[1] == 1;
  }

  // Both buffers are padded, so whole chunks are moved.
  void unfold(const Layer& l, const i8* band, i8* to) const {
    constexpr i64 kChunk = 16;
    const i64 line = in_size[1] * l.inputs(), run = l.weight.size[3] * l.inputs(), runs = l.weight.size[2];
    const i64 down = l.geometry.stride[0] * line, across = l.geometry.stride[1] * l.inputs();
    const i64 between_runs = l.geometry.dilation[0] * line, height = out_size[0], width = out_size[1];
    for (i64 y = 0; y < height; ++y)
      for (i64 x = 0; x < width; ++x)
        for (i64 i = 0; i < runs; ++i, to += run)
          for (i64 k = 0; k < run; k += kChunk)
            memcpy(to + k, band + y * down + x * across + i * between_runs + k, kChunk);
  }
};

xnnpack::Status create_convolution(const xnnpack::Int8Api& xnn, const Layer& l, const Packed& packed,
                                   xnnpack::WeightStore* store, Operator* made) {
  const Channels c(l, packed.pools[0], 0, l.outputs());
  const bool flat = Bands::unfolds(l);
  const Geometry& g = flat ? kPointwise : l.geometry;
  const i64 depth = flat ? l.terms() : l.weight.size[1];
  const auto create = [&](auto function, auto... rest) {
    return function(0, 0, 0, 0, flat ? 1 : l.weight.size[2], flat ? 1 : l.weight.size[3], g.stride[0],
                    g.stride[1], g.dilation[0], g.dilation[1], g.groups, depth, l.outputs() / g.groups,
                    depth * g.groups, l.outputs(), rest..., 0, store, made);
  };
  if (!packed.in_integers)
    return create(xnn.create_convolution2d_nhwc_qd8_f32_qc8w, c.scales.get(), c.weight.get(), c.bias.get(),
                  c.low, c.high);
  const HeapArray<i32> bias(l.outputs());
  for (i64 n = 0; n < l.outputs(); ++n) bias[n] = i32(__builtin_rint(c.bias[n] / l.unit(0, n)));
  return create(xnn.create_convolution2d_nhwc_qs8_qc8w, i8(l.of_input.zero.all), l.of_input.scale.all,
                c.scales.get(), c.weight.get(), bias.get(), i8(l.output.zero), 1 / l.output.inverse_scale,
                i8(l.output.low), i8(l.output.high));
}

void run_convolution(lb_host* host, const Layer& l, const Constants& constants, WeightCache& cache) {
  const xnnpack::Api& api = xnnpack::require(host);
  const xnnpack::Int8Api& xnn = int8_api(host);
  const auto packed = packed_for(l, constants, cache, 1);
  if (!packed->suits || !l.samples_suit_xnnpack()) return run_plainly(host, l);

  const bool unfolds = Bands::unfolds(l), in_integers = packed->in_integers;
  const Bands bands(host, l, in_integers);
  const i64* const size = unfolds ? bands.out_size : bands.in_size;
  const auto create = [&](xnnpack::WeightStore* store, Operator* made) {
    return create_convolution(xnn, l, *packed, store, made);
  };
  const auto reshape = [&](Operator op) {
    const auto function =
        in_integers ? xnn.reshape_convolution2d_nhwc_qs8_qc8w : xnn.reshape_convolution2d_nhwc_qd8_f32_qc8w;
    size_t workspace = 0, height, width;
    check(function(op, 1, size[0], size[1], &workspace, &height, &width, nullptr));
    if (workspace) fail(LB_RUNTIME_ERROR, "XNNPACK wants a workspace for an int8 convolution");
  };
  packed->pools[0].stock(host->threads, api, create, reshape);

  const i64 pixels = l.out_size[0] * l.out_size[1], band_pixels = bands.out_size[0] * bands.out_size[1];
  const i64 band_bytes = padded(bands.in_size[0] * bands.in_size[1] * l.inputs());
  const i64 window_bytes = padded(unfolds ? band_pixels * l.terms() : 0);
  const i64 own_bytes = band_bytes + window_bytes + padded(band_pixels * l.outputs() * sizeof(f32));
  const Scratch<i8> scratch(host, host->threads * own_bytes);
  const int threads = threads_for(host, l.work(l.samples * pixels));
  parallel_for(host, threads, l.samples * bands.count, 1, [&](i64 begin, i64 end, int thread) {
    i8* const copy = scratch + thread * own_bytes;
    i8* const from = unfolds ? copy + band_bytes : copy;
    void* const spare = copy + band_bytes + window_bytes;
    SampleScale scales[1 + xnnpack::kExtraSampleScales] = {};
    const OperatorPool::Loan op(packed->pools[0], api, create);
    reshape(op);
    for (i64 task = begin; task < end; ++task) {
      const i64 sample = task / bands.count, band = task % bands.count;
      const i64 wanted = lesser(band_pixels, pixels - band * band_pixels);
      const bool quantises = l.gives_int8 && !in_integers;
      void* const place = l.out_at((sample * pixels + band * band_pixels) * l.outputs());
      void* const to = wanted == band_pixels && !quantises ? place : spare;
      bands.copy(l, sample, band, copy);
      if (unfolds) bands.unfold(l, copy, from);
      scales[0] = l.scale_of(sample);
      if (in_integers) check(xnn.setup_convolution2d_nhwc_qs8_qc8w(op, nullptr, from, static_cast<i8*>(to)));
      else check(xnn.setup_convolution2d_nhwc_qd8_f32_qc8w(op, nullptr, from, static_cast<f32*>(to), scales));
      check(api.run_operator(op, nullptr));
      if (quantises) quantise(static_cast<i8*>(place), static_cast<f32*>(to), wanted * l.outputs(), l.output);
      else if (to != place) memcpy(place, to, wanted * l.outputs() * l.out_bytes());
    }
  });
}

}  // namespace

template <class Out>
void convolution(lb_host* host, View<Out, 5> out, Output output, View<const i8, 5> input,
                 Quantisation of_input, View<const i8, 5> weight, Quantisation of_weight, const f32* bias,
                 const Constants& constants, WeightCache* cache, const Geometry& geometry) {
  const View<const i8, 4> taps{weight.data,
                               {weight.size[0], weight.size[1], weight.size[3], weight.size[4]},
                               {weight.stride[0], weight.stride[1], weight.stride[3], weight.stride[4]}};
  Layer layer{out.data,
              sizeof(Out) == 1,
              output,
              input.data,
              of_input,
              taps,
              of_weight,
              bias,
              geometry,
              out.size[0],
              {input.size[3], input.size[4]},
              {out.size[3], out.size[4]}};
  if (!layer.samples) return;
  const bool is_pointwise =
      taps.size[2] * taps.size[3] == 1 && !memcmp(&geometry, &kPointwise, sizeof geometry);
  if (!is_pointwise || layer.varies_by_sample()) return run_convolution(host, layer, constants, *cache);
  layer.samples *= out.size[3] * out.size[4];
  for (int dim = 0; dim < 2; ++dim) layer.in_size[dim] = layer.out_size[dim] = 1;
  run_linear(host, layer, constants, *cache);
}

template void convolution(lb_host*, View<i8, 5>, Output, View<const i8, 5>, Quantisation, View<const i8, 5>,
                          Quantisation, const f32*, const Constants&, WeightCache*, const Geometry&);
template void convolution(lb_host*, View<f32, 5>, Output, View<const i8, 5>, Quantisation, View<const i8, 5>,
                          Quantisation, const f32*, const Constants&, WeightCache*, const Geometry&);

}  // namespace lb::int8
