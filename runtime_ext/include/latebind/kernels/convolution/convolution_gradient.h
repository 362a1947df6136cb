// The gradient of a convolution's weight, for f32 and f64. That of its input is another convolution.
#pragma once

#include "latebind/kernels/convolution/convolution.h"

namespace lb {

// `grad_weight` is contiguous.
template <class T>
void convolution_weight_gradient(lb_host* host, View<T, 5> grad_weight, View<const T, 5> grad_out,
                                 View<const T, 5> input, const ConvolutionGeometry& geometry);

}  // namespace lb
