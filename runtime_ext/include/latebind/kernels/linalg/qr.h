// QR factorisation by Householder reflections, of a batch of column-major matrices.
#pragma once

#include "latebind/program/core.h"

namespace lb {

// `q` gets its first `q_columns` columns. `r` is shaped like `a`, and only its upper triangle is R.
void qr(lb_host* host, f64* q, f64* r, const f64* a, i64 batch, i64 rows, i64 columns, i64 q_columns);

}  // namespace lb
