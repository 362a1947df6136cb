#include "latebind/matrix.h"

#include "latebind/simd/tile.h"

namespace lb {
namespace {

// Transposes at most a register's width each way. `from` holds columns that are `from_stride` apart.
template <class T>
LB_INLINE void transpose_tile(T* to, i64 stride, const T* from, i64 from_stride, int rows, int columns) {
  constexpr int width = native::kWidth<T>;
  native::Register<T> tile[width];
  LB_UNROLL for (int c = 0; c < width; ++c) {
    const T* column = from + lesser(c, columns - 1) * from_stride;
    tile[c] = rows == width ? native::load(column) : native::load_first(column, rows);
  }
  native::transpose<T>(tile);
  LB_UNROLL for (int r = 0; r < width; ++r)
    if (r < rows) native::store_first<T>(to + r * stride, tile[r], columns);
}

}  // namespace

template <class T>
void copy_matrix(T* to, i64 stride, Matrix<T> from, i64 rows, i64 columns) {
  constexpr int width = native::kWidth<T>;
  if (from.column_stride == 1) {
    for (i64 row = 0; row < rows; ++row)
      memcpy(to + row * stride, from.from(row, 0).data, columns * sizeof(T));
  } else if (from.row_stride != 1 || rows * columns <= 2 * width) {
    for (i64 row = 0; row < rows; ++row)
      for (i64 column = 0; column < columns; ++column)
        to[row * stride + column] = *from.from(row, column).data;
  } else {
    const i64 step = from.column_stride;
    for (i64 column = 0; column < columns; column += width) {
      const int count = int(lesser(width, columns - column));
      const T* source = from.data + column * step;
      i64 row = 0;
      for (; count == width && row + width <= rows; row += width)
        transpose_tile(to + row * stride + column, stride, source + row, step, width, width);
      for (; row < rows; row += width)
        transpose_tile(to + row * stride + column, stride, source + row, step, lesser(width, rows - row),
                       count);
    }
  }
}

template void copy_matrix(f32*, i64, Matrix<f32>, i64, i64);
template void copy_matrix(f64*, i64, Matrix<f64>, i64, i64);

}  // namespace lb
