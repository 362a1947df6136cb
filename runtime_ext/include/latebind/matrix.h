// A strided matrix of f32 or f64, and copying one to dense rows.
#pragma once

#include "latebind/core.h"
#include "latebind/floats.h"

namespace lb {

template <class T>
struct Matrix {
  const T* data;
  i64 row_stride, column_stride;

  Matrix from(i64 row, i64 column) const {
    return {data + row * row_stride + column * column_stride, row_stride, column_stride};
  }
  Matrix transposed() const { return {data, column_stride, row_stride}; }
};

// Copies rows x columns of `from` to rows that are `stride` apart. Transposing is vectorised.
template <class T>
void copy_matrix(T* to, i64 stride, Matrix<T> from, i64 rows, i64 columns);

}  // namespace lb
