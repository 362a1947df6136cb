// Cholesky factorisation, of a batch of column-major matrices.
#pragma once

#include "latebind/program/core.h"

namespace lb {

// Reads and writes lower triangles. `info` is the order of the first minor that is not positive, or 0.
template <class T>
void cholesky(lb_host* host, T* factor, i32* info, const T* a, i64 batch, i64 n);

}  // namespace lb
