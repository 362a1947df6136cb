// Convolution in up to three dimensions, for f32 and f64. Views are in the logical order N, C, D, H, W, and
// fewer dimensions come with leading spatial sizes of 1. Images are dense and channels-last in memory.
#pragma once

#include "latebind/kernels/epilogue.h"
#include "latebind/program/weight_cache.h"

namespace lb {

struct ConvolutionGeometry {
  i64 stride[3], padding[3], dilation[3], groups;
  bool transposed;
};

// `weight` is in PyTorch's logical order, with any strides. The size of `out` implies the output padding.
// `bias` may be null. Pass `frozen` only if weight and bias are constants: they are then packed once.
template <class T>
void convolution(lb_host* host, View<T, 5> out, View<const T, 5> input, View<const T, 5> weight,
                 const T* bias, const ConvolutionGeometry& geometry, WeightCache* frozen,
                 const Epilogue& epilogue = {});

}  // namespace lb
