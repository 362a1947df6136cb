// Convolution by Winograd's F(2x2, 3x3), which needs 16 multiplications where the direct way needs 36.
#pragma once

#include "latebind/kernels/convolution/convolution.h"

namespace lb::detail {

// Whether the geometry allows it, and the layer is large enough to repay the transforms.
bool suits_winograd(View<f32, 5> out, View<const f32, 5> weight, const ConvolutionGeometry& geometry,
                    bool is_frozen);

// Returns false, leaving `out` undefined, if any sum is not finite: the transforms turn an infinity to NaN.
bool convolve_by_winograd(lb_host* host, View<f32, 5> out, View<const f32, 5> input,
                          View<const f32, 5> weight, const f32* bias, const ConvolutionGeometry& geometry,
                          WeightCache* frozen, const Epilogue& epilogue);

}  // namespace lb::detail
