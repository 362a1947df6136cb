// Triangular systems, in a batch of column-major matrices.
#pragma once

#include "latebind/program/core.h"

namespace lb {

// Solves a x = b, where a is n by n, and only its lower triangle is read.
template <class T>
void solve_lower(lb_host* host, T* x, const T* a, const T* b, i64 batch, i64 n, i64 columns);

}  // namespace lb
