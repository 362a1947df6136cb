// Convolution by XNNPACK's own convolution operators.
#pragma once

#include "latebind/kernels/convolution/convolution.h"

namespace lb::detail {

// Returns false, having done nothing, if XNNPACK cannot express the geometry. Defined only if
// kFloatsInXnnpack.
bool convolve_in_xnnpack(lb_host* host, View<f32, 5> out, View<const f32, 5> input, View<const f32, 5> weight,
                         const f32* bias, const ConvolutionGeometry& geometry, WeightCache& cache,
                         const Epilogue& epilogue);

}  // namespace lb::detail
