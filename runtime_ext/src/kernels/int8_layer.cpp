#include "latebind/kernels/int8/int8_layer.h"

#include "latebind/simd/simd.h"

namespace lb::int8 {
namespace {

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

}  // namespace

WeightCache::Use<Packed> packed_for(const Layer& layer, const Constants& constants, WeightCache& cache,
                                    i64 slices) {
  constexpr i64 kChannelMultiple = 32;
  const i64 width = ceil_div(ceil_div(layer.outputs(), slices), kChannelMultiple) * kChannelMultiple;
  return cache.get<Packed>(constants, [&] { return new Packed(layer, width); });
}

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

void quantise(i8* to, const f32* from, i64 count, const Output output) {
  const Vec<f32> low = output.low - output.zero, high = output.high - output.zero;
  // Adding this rounds to an integer, which it leaves in the low bits. An odd zero point would upset the
  // ties.
  constexpr f32 kRounder = 0x1.8p23f;
  const i32 zero = i32(output.zero);
  for_lanes(0, count, [&](i64 i, auto lanes) LB_LAMBDA {
    const Vec<f32> steps = load(from + i, lanes) * output.inverse_scale;
    store(to + i, reinterpret<i32>(detail::below(detail::above(steps, low), high) + kRounder) + zero, lanes);
  });
}

void run_plainly(lb_host* host, const Layer& l) {
  const Geometry& g = l.geometry;
  const i64 depth = l.weight.size[1], per_image = l.out_size[0] * l.out_size[1],
            pixels = l.samples * per_image;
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

}  // namespace lb::int8
