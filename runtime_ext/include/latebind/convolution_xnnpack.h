// Convolution by XNNPACK's own convolution operators.
#pragma once

#include "latebind/convolution.h"

namespace lb::detail {

// Returns false, having done nothing, if XNNPACK cannot express the geometry or is absent and not needed.
bool convolve_in_xnnpack(lb_host* host, View<f32, 5> out, View<const f32, 5> input, View<const f32, 5> weight,
                         const f32* bias, const ConvolutionGeometry& geometry, WeightCache* frozen);

}  // namespace lb::detail
