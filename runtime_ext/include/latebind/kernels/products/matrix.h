// A strided matrix of f32 or f64, and copying one to dense rows.
#pragma once

#include "latebind/kernels/floats.h"
#include "latebind/program/core.h"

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

// The first matrix in the last two dimensions. The stride of a dimension of size 1 means nothing, and 1 opens
// the most paths.
template <class T, int Rank>
Matrix<T> last_matrix(View<const T, Rank> x) {
  const auto stride = [&](int dim) { return x.size[dim] == 1 ? 1 : x.stride[dim]; };
  return {x.data, stride(Rank - 2), stride(Rank - 1)};
}

// Copies rows x columns of `from` to rows that are `stride` apart. Transposing is vectorised.
template <class T>
void copy_matrix(T* to, i64 stride, Matrix<T> from, i64 rows, i64 columns);

}  // namespace lb
