// Batched matrix multiplication.
#pragma once

#include "latebind/kernels/epilogue.h"
#include "latebind/program/weight_cache.h"

namespace lb {

// out[B, M, N] = a[B, M, K] b[B, K, N] + bias[N], for f32 and f64. `out` is contiguous; a and b have any
// strides. `bias` may be null. Pass `frozen` only if b and bias are constants: they are then packed once.
template <class T>
void matmul(lb_host* host, View<T, 3> out, View<const T, 3> a, View<const T, 3> b, const T* bias,
            WeightCache* frozen, const Epilogue& epilogue = {});

}  // namespace lb
