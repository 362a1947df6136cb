// Matrix products with one matrix for each segment of rows. The segments run side by side.
// For f32 and f64. `out` is contiguous, the operands have any strides, and the offsets have been checked.
#pragma once

#include "latebind/program/core.h"
#include "latebind/program/weight_cache.h"

namespace lb {

// out[R, N]: each of rows[R, K] by its segment's one of matrices[S, K, N], or 0 outside every segment.
// Pass `frozen` only if the matrices are constants: they are then packed once.
template <class T>
void segment_matmul(lb_host* host, View<T, 2> out, View<const T, 2> rows, View<const T, 3> matrices,
                    const i64* offsets, WeightCache* frozen);

// out[S, K, N]: for each segment, the transpose of its part of left[R, K] by its part of right[R, N].
template <class T>
void segment_outer_sum(lb_host* host, View<T, 3> out, View<const T, 2> left, View<const T, 2> right,
                       const i64* offsets);

}  // namespace lb
