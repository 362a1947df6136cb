// Eigenvalues and eigenvectors of a batch of symmetric, column-major matrices.
#pragma once

#include "latebind/program/core.h"

namespace lb {

// Reads the lower triangle. The values ascend. `vectors` may be null. `info` is 0 unless the method failed.
void eigh(lb_host* host, f64* values, f64* vectors, i32* info, const f64* a, i64 batch, i64 n);

}  // namespace lb
