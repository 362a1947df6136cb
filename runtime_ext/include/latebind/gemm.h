// Matrix products on one thread, for f32 and f64: the core of matmul, convolution and attention.
#pragma once

#include "latebind/matrix.h"

namespace lb::gemm {

// out[m, n] = a[m, k] b[k, n] + addend[m, n].
template <class T>
struct Product {
  i64 m, n, k;
  T* out;
  i64 out_stride;
  Matrix<T> a, b;
  const T* addend = nullptr;  // may be `out`, or with a stride of 0 a bias
  i64 addend_stride = 0;

  Product block(i64 row, i64 rows, i64 column, i64 columns) const {
    return {rows, columns, k, out + row * out_stride + column, out_stride, a.from(row, 0), b.from(0, column),
            addend ? addend + row * addend_stride + column : nullptr, addend_stride};
  }

  // The terms [first, first + count) of each sum, added to what the earlier ones left in `out`.
  Product terms(i64 first, i64 count) const {
    return {m, n, count, out, out_stride, a.from(0, first), b.from(first, 0), first ? out : addend,
            first ? out_stride : addend_stride};
  }

  Product accumulating(bool add = true) const {
    return {m, n, k, out, out_stride, a, b, add ? out : nullptr, out_stride};
  }
};

// The elements of workspace that suffice for any product of at most n columns and k terms.
template <class T>
i64 workspace_size(i64 n, i64 k);

template <class T>
void multiply(const Product<T>& product, T* workspace);

// Copies nothing, so it suits operands that are in cache. The column stride of b must be 1.
template <class T>
void multiply_in_place(const Product<T>& product);

}  // namespace lb::gemm
