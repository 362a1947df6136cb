// LU factorisation with partial pivoting, of a batch of column-major matrices.
#pragma once

#include "latebind/program/core.h"

namespace lb {

// As in LAPACK, pivots count from 1, and so does `info`, which is the first pivot that is zero, or 0.
template <class T>
void lu_factor(lb_host* host, T* lu, i32* pivots, i32* info, const T* a, i64 batch, i64 rows, i64 columns);

}  // namespace lb
