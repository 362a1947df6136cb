// Singular value decomposition, of a batch of column-major matrices.
#pragma once

#include "latebind/program/core.h"

namespace lb {

// The values descend. `u` and `v` may both be null, and are square if `full`. `info` is 1 for a matrix with NaN.
void svd(lb_host* host, f64* values, f64* u, f64* v, i32* info, const f64* a, i64 batch, i64 rows, i64 columns,
         bool full);

}  // namespace lb
