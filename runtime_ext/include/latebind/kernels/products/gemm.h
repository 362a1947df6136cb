// Matrix products on one thread, for f32 and f64: the core of matmul, convolution and attention.
#pragma once

#include "latebind/kernels/products/matrix.h"
#include "latebind/simd/native.h"

namespace lb::gemm {

// A tile's sums fill three quarters of the registers.
constexpr int kTileRows = 6, kTileVectors = kRegisters / 8;

template <class T>
constexpr int kPanelWidth = kTileVectors * native::kWidth<T>;

// How a panel holds its elements. Many f32 weights were saved or trained in 16 bits, and lose nothing in them.
enum class Format : i32 { kFull, kBfloat16, kFloat16 };

// out[m, n] = a[m, k] b[k, n] + addend[m, n].
template <class T>
struct Product {
  i64 m, n, k;
  T* out;
  i64 out_stride;
  Matrix<T> a, b;
  const T* addend = nullptr;  // may be `out`, or with a stride of 0 a bias
  i64 addend_stride = 0;
  bool is_packed = false;  // b came from `as_packed`, so a block must start at a panel
  Format format = Format::kFull;

  Product block(i64 row, i64 rows, i64 column, i64 columns) const {
    return {rows, columns, k, out + row * out_stride + column, out_stride, a.from(row, 0), b.from(0, column),
            addend ? addend + row * addend_stride + column : nullptr, addend_stride, is_packed, format};
  }

  // The terms [first, first + count) of each sum, added to what the earlier ones left in `out`.
  Product terms(i64 first, i64 count) const {
    return {m, n, count, out, out_stride, a.from(0, first), b.from(first, 0), first ? out : addend,
            first ? out_stride : addend_stride, is_packed, format};
  }

  Product accumulating(bool add = true) const {
    return {m, n, k, out, out_stride, a, b, add ? out : nullptr, out_stride, is_packed, format};
  }

  bool needs_workspace() const { return !is_packed || format != Format::kFull; }

  // Whether b is read or packed a panel at a time, so that narrow blocks cost no more than wide ones.
  bool goes_by_panels() const { return is_packed || (b.row_stride == 1 && a.column_stride == 1); }
};

// The size of the fewest equal blocks of at most `limit` that cover `total`, rounded up.
inline i64 even_block(i64 total, i64 limit, i64 multiple) {
  return ceil_div(ceil_div(total, ceil_div(total, limit)), multiple) * multiple;
}

// Packed, a k x n matrix is one panel after another, each holding k rows of kPanelWidth columns.
// Sizes and strides count Ts, each of which has room for two elements of a 16-bit format.
template <class T>
Matrix<T> as_packed(const T* panels, i64 k, Format format = Format::kFull) {
  if (format == Format::kFull) return {panels, kPanelWidth<T>, k};
  return {panels, kPanelWidth<T> / 2, ceil_div(k, 2)};
}

template <class T>
i64 packed_size(i64 n, i64 k, Format format = Format::kFull) {
  return ceil_div(n, kPanelWidth<T>) * kPanelWidth<T> * as_packed<T>(nullptr, k, format).column_stride;
}

template <class T>
void pack(T* panels, Matrix<T> b, i64 k, i64 n, Format format = Format::kFull);

// Whether the format keeps every bit of b, and this processor widens it cheaply.
template <class T>
bool fits(Format format, Matrix<T> b, i64 k, i64 n);

// The elements of workspace that suffice for any product of at most n columns and k terms.
template <class T>
i64 workspace_size(i64 n, i64 k);

// The workspace may be null unless the product `needs_workspace`.
template <class T>
void multiply(const Product<T>& product, T* workspace);

// Copies nothing, so it suits operands that are in cache. The column stride of b must be 1.
template <class T>
void multiply_in_place(const Product<T>& product);

}  // namespace lb::gemm
