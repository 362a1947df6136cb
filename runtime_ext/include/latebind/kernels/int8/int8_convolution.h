// A convolution on int8 tensors with constant weights. `Out` is i8 or f32.
#pragma once

#include "latebind/kernels/int8/int8.h"

namespace lb::int8 {

// Views are in the logical order N, C, 1, H, W. Images are dense and channels-last in memory. A depthwise
// convolution with an i8 result needs an input whose quantisation is the same for every sample and call.
template <class Out>
void convolution(lb_host* host, View<Out, 5> out, Output output, View<const i8, 5> input,
                 Quantisation of_input, View<const i8, 5> weight, Quantisation of_weight, const f32* bias,
                 const Constants& constants, WeightCache* cache, const Geometry& geometry);

}  // namespace lb::int8
