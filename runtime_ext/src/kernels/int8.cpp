// Threads share a layer as tiles, each run by a copy of an XNNPACK operator. The copies share packed weights.
//
// XNNPACK's operators from int8 to int8 round the bias to an integer, which moves some results a step away from
// eager's. So tiles come out as floats and are quantised while in cache, except in a depthwise convolution, for
// which there is no such kernel. What XNNPACK cannot do, such as a weight's zero point, runs in a plain loop.
#include "latebind/int8.h"

#include "latebind/int8_xnnpack.h"
#include "latebind/simd.h"

namespace lb::int8 {
namespace {

using xnnpack::check;
using xnnpack::Operator;
using xnnpack::OperatorPool;
using xnnpack::SampleScale;

const xnnpack::Int8Api& int8_api(lb_host* host) {
  static Mutex mutex;
  static const xnnpack::Int8Api* known;
  if (const auto* api = __atomic_load_n(&known, __ATOMIC_ACQUIRE)) return *api;
  const xnnpack::Int8Api found(host);  // outside the lock, since the host may take locks of its own
  const Lock lock(mutex);
  static const xnnpack::Int8Api api = found;
  __atomic_store_n(&known, &api, __ATOMIC_RELEASE);
  return api;
}

bool is_usable_scale(f32 scale) { return scale > 0 && __builtin_isnormal(scale); }
bool fits_int8(i64 number) { return number == i8(number); }

i64 padded(i64 bytes) { return (bytes / LB_SCRATCH_PADDING + 2) * LB_SCRATCH_PADDING; }

void quantise(i8* to, const f32* from, i64 count, const Output output) {
  const Vec<f32> low = output.low - output.zero, high = output.high - output.zero;
  // Adding this rounds to an integer, which it leaves in the low bits. An odd zero point would upset the ties.
  constexpr f32 kRounder = 0x1.8p23f;
  const i32 zero = i32(output.zero);
  for_lanes(0, count, [&](i64 i, auto lanes) LB_LAMBDA {
    const Vec<f32> steps = load(from + i, lanes) * output.inverse_scale;
    store(to + i, reinterpret<i32>(detail::below(detail::above(steps, low), high) + kRounder) + zero, lanes);
  });
}

// A convolution. A linear layer is one whose images are single pixels.
struct Layer {
  void* out;
  bool gives_int8;
  Output output;
  const i8* input;
  Quantisation of_input;
  View<const i8, 4> weight;  // outputs, inputs of a group, height, width
  Quantisation of_weight;
  const f32* bias;
  Geometry geometry;
  i64 samples, in_size[2], out_size[2];

  i64 inputs() const { return weight.size[1] * geometry.groups; }
  i64 outputs() const { return weight.size[0]; }
  i64 terms() const { return weight.size[1] * weight.size[2] * weight.size[3]; }
  i64 out_bytes() const { return gives_int8 ? sizeof(i8) : sizeof(f32); }
  char* out_at(i64 element) const { return static_cast<char*>(out) + element * out_bytes(); }
  bool varies_by_sample() const { return of_input.scale.array || of_input.zero.array; }
  SampleScale scale_of(i64 sample) const { return {i32(of_input.zero[sample]), of_input.scale[sample]}; }
  f32 shift(i64 channel) const { return bias ? bias[channel] : 0; }
  f64 unit(i64 sample, i64 channel) const { return f64(of_input.scale[sample]) * of_weight.scale[channel]; }
  double work(i64 pixels) const { return double(pixels) * outputs() * (terms() + 16) / 24; }

  // Channels [first, first + count), with the inputs of each tap together.
  void order_weights(i8* to, i64 first, i64 count) const {
    for (i64 channel = first; channel < first + count; ++channel)
      for (i64 y = 0; y < weight.size[2]; ++y)
        for (i64 x = 0; x < weight.size[3]; ++x) {
          const i8* tap = weight.data + channel * weight.stride[0] + y * weight.stride[2] + x * weight.stride[3];
          for (i64 k = 0; k < weight.size[1]; ++k) *to++ = tap[k * weight.stride[1]];
        }
  }

  bool weights_suit_xnnpack() const {
    for (i64 channel = 0; channel < outputs(); ++channel) {
      if (of_weight.zero[channel] || !is_usable_scale(of_weight.scale[channel])) return false;
      if (!__builtin_isfinite(shift(channel))) return false;
    }
    return gives_int8 || output.low < output.high;
  }

  // The depthwise kernel adds the bias to the sums, in int32. Rounding it must move no result by half a step.
  bool suits_depthwise_kernel() const {
    bool suits = gives_int8 && geometry.groups > 1 && weight.size[1] == 1 && output.low < output.high;
    const f64 room = INT32_MAX - 255.0 * 128 * terms();
    for (i64 channel = 0; suits && channel < outputs(); ++channel) {
      const f64 step = unit(0, channel);
      suits = step * output.inverse_scale < 1 && __builtin_fabs(shift(channel)) < room * step;
    }
    return suits;
  }

  bool samples_suit_xnnpack() const {
    bool suits = true;
    for (i64 sample = 0; sample < (varies_by_sample() ? samples : 1); ++sample)
      suits &= is_usable_scale(of_input.scale[sample]) && fits_int8(of_input.zero[sample]);
    return suits;
  }
};

// Some output channels of a layer, as XNNPACK's `create` functions take them.
struct Channels {
  Channels(const Layer& l, const OperatorPool& pool, i64 first, i64 count)
      : weight(pool.is_packed() ? 0 : count * l.terms()), scales(count), bias(count),
        low(l.gives_int8 ? -xnnpack::kUnbounded : l.output.low),
        high(l.gives_int8 ? xnnpack::kUnbounded : l.output.high) {
    if (!pool.is_packed()) l.order_weights(weight, first, count);
    for (i64 n = 0; n < count; ++n) scales[n] = l.of_weight.scale[first + n], bias[n] = l.shift(first + n);
  }

  const HeapArray<i8> weight;
  const HeapArray<f32> scales, bias;
  const f32 low, high;  // of floats
};

// The plain loop

f64 centred_dot(const i8* x, i64 x_zero, const i8* w, i64 w_zero, i64 count) {
  constexpr int kChunk = 16;  // a fixed count, which compilers vectorise
  i64 products = 0, x_sum = 0, w_sum = 0, k = 0;
  for (; k + kChunk <= count; k += kChunk) {
    i32 p = 0, a = 0, b = 0;
    for (int n = 0; n < kChunk; ++n) p += x[k + n] * w[k + n], a += x[k + n], b += w[k + n];
    products += p, x_sum += a, w_sum += b;
  }
  for (; k < count; ++k) products += x[k] * w[k], x_sum += x[k], w_sum += w[k];
  return products - f64(w_zero) * x_sum - f64(x_zero) * (w_sum - f64(w_zero) * count);
}

void run_plainly(lb_host* host, const Layer& l) {
  const Geometry& g = l.geometry;
  const i64 depth = l.weight.size[1], per_image = l.out_size[0] * l.out_size[1], pixels = l.samples * per_image;
  const Scratch<i8> ordered(host, l.outputs() * l.terms());
  l.order_weights(ordered, 0, l.outputs());
  parallel_for(host, threads_for(host, 8 * l.work(pixels)), pixels, 1, [&](i64 begin, i64 end, int) {
    for (i64 pixel = begin; pixel < end; ++pixel) {
      const i64 sample = pixel / per_image;
      const i64 top = pixel % per_image / l.out_size[1] * g.stride[0] - g.padding[0];
      const i64 left = pixel % l.out_size[1] * g.stride[1] - g.padding[1];
      const i8* w = ordered;
      for (i64 channel = 0; channel < l.outputs(); ++channel) {
        const i8* group = l.input + channel / (l.outputs() / g.groups) * depth;
        f64 sum = 0;
        for (i64 i = 0, y = top; i < l.weight.size[2]; ++i, y += g.dilation[0])
          for (i64 j = 0, x = left; j < l.weight.size[3]; ++j, x += g.dilation[1], w += depth)
            if (y >= 0 && y < l.in_size[0] && x >= 0 && x < l.in_size[1])
              sum += centred_dot(group + ((sample * l.in_size[0] + y) * l.in_size[1] + x) * l.inputs(),
                                 l.of_input.zero[sample], w, l.of_weight.zero[channel], depth);
        f32 value = sum * l.unit(sample, channel) + l.shift(channel);
        if (l.gives_int8) value = __builtin_rintf(value * l.output.inverse_scale) + l.output.zero;
        value = value < l.output.low ? l.output.low : value > l.output.high ? l.output.high : value;
        const i64 at = pixel * l.outputs() + channel;
        if (l.gives_int8) static_cast<i8*>(l.out)[at] = value == value ? i8(value) : 0;
        else static_cast<f32*>(l.out)[at] = value;
      }
    }
  });
}

// XNNPACK

// One operator for each slice of the output channels.
struct Packed : WeightCache::Entry {
  Packed(const Layer& layer, i64 width)
      : suits(layer.weights_suit_xnnpack()), in_integers(layer.suits_depthwise_kernel()), width(width),
        slices(ceil_div(layer.outputs(), width)), pools(new OperatorPool[slices]) {}
  ~Packed() override { delete[] pools; }

  // Whether the operators were last prepared for something else. They are from now on for `shape`.
  bool needs_preparing(i64 shape) { return __atomic_exchange_n(&prepared_for, shape, __ATOMIC_RELAXED) != shape; }

  const bool suits, in_integers;
  const i64 width, slices;
  OperatorPool* const pools;
  i64 prepared_for = 0;
};

// Holds a copy for every thread at once, so that no later call has to allocate, however its threads overlap.
template <class Borrow>
void prepare_copies(int count, const Borrow& borrow) {
  borrow([&](Operator) {
    if (count > 1) prepare_copies(count - 1, borrow);
  });
}

WeightCache::Use<Packed> packed_for(const Layer& layer, const Constants& constants, WeightCache& cache, i64 slices) {
  constexpr i64 kChannelMultiple = 32;
  const i64 width = ceil_div(ceil_div(layer.outputs(), slices), kChannelMultiple) * kChannelMultiple;
  return cache.get<Packed>(constants, [&] { return new Packed(layer, width); });
}

void run_linear(lb_host* host, const Layer& l, const Constants& constants, WeightCache& cache) {
  const xnnpack::Api& api = xnnpack::require(host);
  const xnnpack::Int8Api& xnn = int8_api(host);
  const i64 m = l.samples, n = l.outputs(), k = l.inputs();
  // With few rows, threads share the channels. Reading the weights takes as long as a few more rows.
  constexpr i64 kFewRows = 16, kReadCost = 3, kRowMultiple = 16, kTileFloats = 6144;
  const auto packed = packed_for(l, constants, cache, threads_for(host, l.work(kFewRows)));
  if (!packed->suits || !l.samples_suit_xnnpack()) return run_plainly(host, l);

  const i64 width = packed->width;
  const auto borrow = [&](i64 slice, const auto& use) {
    OperatorPool& pool = packed->pools[slice];
    use(OperatorPool::Loan(pool, api, [&](xnnpack::WeightStore* store, Operator* made) {
      const i64 count = lesser(width, n - slice * width);
      const Channels c(l, pool, slice * width, count);
      return xnn.create_fully_connected_nc_qd8_f32_qc8w(k, count, k, l.gives_int8 ? count : n, c.scales,
                                                        c.weight, c.bias, c.low, c.high, 0, store, made);
    }));
  };
  if (packed->needs_preparing(host->threads))
    for (i64 slice = 0; slice < packed->slices; ++slice)
      prepare_copies(host->threads, [&](const auto& use) { borrow(slice, use); });

  const i64 tile_rows = greater(2, lesser(16, kTileFloats / width / kRowMultiple)) * kRowMultiple;
  const i64 scale_bytes = padded((tile_rows + xnnpack::kExtraSampleScales) * sizeof(SampleScale));
  const i64 float_bytes = padded(l.gives_int8 ? tile_rows * width * sizeof(f32) : 0);
  const i64 own_bytes = scale_bytes + float_bytes + padded(tile_rows * k);
  const Scratch<char> scratch(host, host->threads * own_bytes);

  const auto run_rows = [&](i64 slice, i64 begin, i64 end, int thread) {
    char* const own = scratch + thread * own_bytes;
    SampleScale* const scales = reinterpret_cast<SampleScale*>(own);
    f32* const floats = reinterpret_cast<f32*>(own + scale_bytes);
    const i64 count = lesser(width, n - slice * width);
    borrow(slice, [&](Operator op) {
      for (i64 first = begin; first < end; first += tile_rows) {
        const i64 rows = lesser(tile_rows, end - first);
        if (first == begin || l.varies_by_sample())
          for (i64 row = 0; row < rows + xnnpack::kExtraSampleScales; ++row)
            scales[row] = l.scale_of(lesser(first + row, m - 1));
        const i8* from = l.input + first * k;
        if ((m - first - rows) * k < xnnpack::kOverRead && !xnnpack::can_over_read(from + rows * k))
          from = static_cast<const i8*>(memcpy(own + scale_bytes + float_bytes, from, rows * k));
        void* const place = l.out_at(first * n + slice * width);
        size_t workspace = 0;
        check(xnn.reshape_fully_connected_nc_qd8_f32_qc8w(op, rows, &workspace, nullptr));
        if (workspace) fail(LB_RUNTIME_ERROR, "XNNPACK wants a workspace for an int8 linear layer");
        f32* const to = l.gives_int8 ? floats : static_cast<f32*>(place);
        check(xnn.setup_fully_connected_nc_qd8_f32_qc8w(op, from, to, nullptr, scales));
        check(api.run_operator(op, nullptr));
        const i64 runs = count == n ? 1 : rows;
        for (i64 run = 0; l.gives_int8 && run < runs; ++run)
          quantise(static_cast<i8*>(place) + run * n, floats + run * count, rows / runs * count, l.output);
      }
    });
  };
  const int threads = threads_for(host, l.work(m + kReadCost));
  if (packed->slices >= threads && m < 4 * kRowMultiple * threads) {
    parallel_for(host, threads, packed->slices, 1, [&](i64 begin, i64 end, int thread) {
      for (i64 slice = begin; slice < end; ++slice) run_rows(slice, 0, m, thread);
    });
  } else {
    parallel_for(host, threads, m, 4, [&](i64 begin, i64 end, int thread) {
      for (i64 slice = 0; slice < packed->slices; ++slice) run_rows(slice, begin, end, thread);
    });
  }
}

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

  // Kernels round the channels of each tap up to 4 or 8, so with very few it pays to lay each window out whole.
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

constexpr Geometry kPointwise{{1, 1}, {0, 0}, {1, 1}, 1};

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
                c.scales.get(), c.weight.get(), bias.get(), i8(l.output.zero),
                1 / l.output.inverse_scale, i8(l.output.low), i8(l.output.high));
}

void run_convolution(lb_host* host, const Layer& l, const Constants& constants, WeightCache& cache) {
  const xnnpack::Api& api = xnnpack::require(host);
  const xnnpack::Int8Api& xnn = int8_api(host);
  const auto packed = packed_for(l, constants, cache, 1);
  if (!packed->suits || !l.samples_suit_xnnpack()) return run_plainly(host, l);

  const bool unfolds = Bands::unfolds(l), in_integers = packed->in_integers;
  const Bands bands(host, l, in_integers);
  const i64* const size = unfolds ? bands.out_size : bands.in_size;
  const auto borrow = [&](const auto& use) {
    const OperatorPool::Loan op(packed->pools[0], api, [&](xnnpack::WeightStore* store, Operator* made) {
      return create_convolution(xnn, l, *packed, store, made);
    });
    size_t workspace = 0, height, width;
    check((in_integers ? xnn.reshape_convolution2d_nhwc_qs8_qc8w : xnn.reshape_convolution2d_nhwc_qd8_f32_qc8w)(
        op, 1, size[0], size[1], &workspace, &height, &width, nullptr));
    if (workspace) fail(LB_RUNTIME_ERROR, "XNNPACK wants a workspace for an int8 convolution");
    use(op);
  };
  if (packed->needs_preparing((size[0] << 36) ^ (size[1] << 12) ^ host->threads))
    prepare_copies(host->threads, borrow);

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
    borrow([&](Operator op) {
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
  });
}

}  // namespace

template <class Out>
void linear(lb_host* host, View<Out, 3> out, Output output, View<const i8, 3> input, Quantisation of_input,
            View<const i8, 2> weight, Quantisation of_weight, const f32* bias, const Constants& constants,
            WeightCache* cache) {
  const View<const i8, 4> taps{weight.data, {weight.size[0], weight.size[1], 1, 1}, {weight.stride[0], weight.stride[1]}};
  const Layer layer{out.data, sizeof(Out) == 1, output, input.data, of_input, taps, of_weight, bias, kPointwise,
                    out.size[0] * out.size[1], {1, 1}, {1, 1}};
  if (layer.samples) run_linear(host, layer, constants, *cache);
}

template <class Out>
void convolution(lb_host* host, View<Out, 5> out, Output output, View<const i8, 5> input, Quantisation of_input,
                 View<const i8, 5> weight, Quantisation of_weight, const f32* bias, const Constants& constants,
                 WeightCache* cache, const Geometry& geometry) {
  const View<const i8, 4> taps{weight.data, {weight.size[0], weight.size[1], weight.size[3], weight.size[4]},
                               {weight.stride[0], weight.stride[1], weight.stride[3], weight.stride[4]}};
  Layer layer{out.data, sizeof(Out) == 1, output, input.data, of_input, taps, of_weight, bias, geometry,
              out.size[0], {input.size[3], input.size[4]}, {out.size[3], out.size[4]}};
  if (!layer.samples) return;
  const bool is_pointwise = taps.size[2] * taps.size[3] == 1 && !memcmp(&geometry, &kPointwise, sizeof geometry);
  if (!is_pointwise || layer.varies_by_sample()) return run_convolution(host, layer, constants, *cache);
  layer.samples *= out.size[3] * out.size[4];
  for (int dim = 0; dim < 2; ++dim) layer.in_size[dim] = layer.out_size[dim] = 1;
  run_linear(host, layer, constants, *cache);
}

#define LB_INSTANTIATE(Out)                                                                                    \
  template void linear(lb_host*, View<Out, 3>, Output, View<const i8, 3>, Quantisation, View<const i8, 2>,     \
                       Quantisation, const f32*, const Constants&, WeightCache*);                              \
  template void convolution(lb_host*, View<Out, 5>, Output, View<const i8, 5>, Quantisation, View<const i8, 5>, \
                            Quantisation, const f32*, const Constants&, WeightCache*, const Geometry&)
LB_INSTANTIATE(i8);
LB_INSTANTIATE(f32);

}  // namespace lb::int8
