// What the int8 linear layer and convolution share. Threads take tiles, each run by a copy of an XNNPACK
// operator, and the copies share packed weights.
//
// XNNPACK's operators from int8 to int8 round the bias to an integer, which moves some results a step away
// from eager's. So tiles come out as floats and are quantised while in cache, except in a depthwise
// convolution, for which there is no such kernel.
#pragma once

#include "latebind/kernels/int8/int8.h"
#include "latebind/kernels/int8/int8_xnnpack.h"

namespace lb::int8 {

using xnnpack::check;
using xnnpack::Operator;
using xnnpack::OperatorPool;
using xnnpack::SampleScale;

inline bool is_usable_scale(f32 scale) { return scale > 0 && __builtin_isnormal(scale); }
inline bool fits_int8(i64 number) { return number == i8(number); }

// The size of a part of a scratch block, so that it is aligned and padded like a whole one.
inline i64 padded(i64 bytes) { return (bytes / LB_SCRATCH_PADDING + 2) * LB_SCRATCH_PADDING; }

constexpr Geometry kPointwise{{1, 1}, {0, 0}, {1, 1}, 1};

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
          const i8* tap =
              weight.data + channel * weight.stride[0] + y * weight.stride[2] + x * weight.stride[3];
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
      : weight(pool.is_packed() ? 0 : count * l.terms()),
        scales(count),
        bias(count),
        low(l.gives_int8 ? -xnnpack::kUnbounded : l.output.low),
        high(l.gives_int8 ? xnnpack::kUnbounded : l.output.high) {
    if (!pool.is_packed()) l.order_weights(weight, first, count);
    for (i64 n = 0; n < count; ++n) scales[n] = l.of_weight.scale[first + n], bias[n] = l.shift(first + n);
  }

  const HeapArray<i8> weight;
  const HeapArray<f32> scales, bias;
  const f32 low, high;  // of floats
};

// One operator for each slice of the output channels.
struct Packed : WeightCache::Entry {
  Packed(const Layer& layer, i64 width)
      : suits(layer.weights_suit_xnnpack()),
        in_integers(layer.suits_depthwise_kernel()),
        width(width),
        slices(ceil_div(layer.outputs(), width)),
        pools(new OperatorPool[slices]) {}
  ~Packed() override { delete[] pools; }

  const bool suits, in_integers;
  const i64 width, slices;
  OperatorPool* const pools;
};

WeightCache::Use<Packed> packed_for(const Layer&, const Constants&, WeightCache&, i64 slices);

const xnnpack::Int8Api& int8_api(lb_host* host);

void quantise(i8* to, const f32* from, i64 count, Output output);

// For what XNNPACK cannot do, such as a weight's zero point.
void run_plainly(lb_host* host, const Layer& layer);

}  // namespace lb::int8
