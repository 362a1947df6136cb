// Linear layers and convolutions on int8 tensors with constant weights. `Out` is i8 or f32.
#pragma once

#include "latebind/core.h"
#include "latebind/weight_cache.h"

namespace lb::int8 {

// One number for each sample or output channel or, with no array, the same for all.
template <class T>
struct Each {
  const T* array;
  T all;
  T operator[](i64 index) const { return array ? array[index] : all; }
};

// An integer q stands for (q - zero) * scale.
struct Quantisation {
  Each<f32> scale;
  Each<i64> zero;
};

// An i8 result is round(sum * inverse_scale) + zero. Either kind is then clamped to [low, high].
struct Output {
  f32 low, high;
  f32 inverse_scale = 1, zero = 0;
};

// The tensors that the weight, its quantisation and the bias come from. Those are packed again if these move.
struct Constants {
  const void* tensors[8];
};

// By height and width.
struct Geometry {
  i64 stride[2], padding[2], dilation[2], groups;
};

// Dense [B, M, K] by the transpose of [N, K], which has any strides. `bias` may be null.
template <class Out>
void linear(lb_host* host, View<Out, 3> out, Output output, View<const i8, 3> input, Quantisation of_input,
            View<const i8, 2> weight, Quantisation of_weight, const f32* bias, const Constants& constants,
            WeightCache* cache);

// Views are in the logical order N, C, 1, H, W. Images are dense and channels-last in memory. A depthwise
// convolution with an i8 result needs an input whose quantisation is the same for every sample and call.
template <class Out>
void convolution(lb_host* host, View<Out, 5> out, Output output, View<const i8, 5> input, Quantisation of_input,
                 View<const i8, 5> weight, Quantisation of_weight, const f32* bias, const Constants& constants,
                 WeightCache* cache, const Geometry& geometry);

}  // namespace lb::int8
