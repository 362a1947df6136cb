// Discrete Fourier transforms of contiguous rows of any length, for f32 and f64. A complex number is a
// pair of T. Each result is multiplied by `scale`, and not otherwise normalised.
#pragma once

#include "latebind/program/core.h"

namespace lb {

// [rows, n, 2] to [rows, n, 2].
template <class T>
void fft_complex(lb_host* host, T* out, const T* in, i64 rows, i64 n, bool inverse, f64 scale);

// [rows, n] to [rows, n / 2 + 1, 2].
template <class T>
void fft_real_forward(lb_host* host, T* out, const T* in, i64 rows, i64 n, f64 scale);

// [rows, n / 2 + 1, 2] to [rows, n].
template <class T>
void fft_real_inverse(lb_host* host, T* out, const T* in, i64 rows, i64 n, f64 scale);

}  // namespace lb
