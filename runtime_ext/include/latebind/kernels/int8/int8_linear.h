// A linear layer on int8 tensors with constant weights. `Out` is i8 or f32.
#pragma once

#include "latebind/kernels/int8/int8.h"

namespace lb::int8 {

// Dense [B, M, K] by the transpose of [N, K], which has any strides. `bias` may be null.
template <class Out>
void linear(lb_host* host, View<Out, 3> out, Output output, View<const i8, 3> input, Quantisation of_input,
            View<const i8, 2> weight, Quantisation of_weight, const f32* bias, const Constants& constants,
            WeightCache* cache);

// For a convolution that is a linear layer on each pixel.
struct Layer;
void run_linear(lb_host* host, const Layer& layer, const Constants& constants, WeightCache& cache);

}  // namespace lb::int8
