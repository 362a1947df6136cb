#include "latebind/kernels/products/matrix.h"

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

// A whole tile. Loading half of each register from another column saves the shuffles that cross halves.
template <class T>
LB_INLINE void transpose_whole_tile(T* to, i64 stride, const T* from, i64 from_stride) {
  constexpr int width = native::kWidth<T>;
  if constexpr (width == 8 && sizeof(T) == 4) {
    constexpr native::UpTo<width> lanes{};
    LB_UNROLL for (int row = 0; row < width; row += 4) {
      native::Register<T> x[4];
      LB_UNROLL for (int c = 0; c < 4; ++c) {
        const T* column = from + c * from_stride + row;
        x[c] = native::join<T>(native::load<T, 4>(column), native::load<T, 4>(column + 4 * from_stride),
                               native::UpTo<4>{});
      }
      using native::interleave;
      const auto a = interleave<T, 0>(x[0], x[2], lanes), b = interleave<T, 0>(x[1], x[3], lanes);
      const auto c = interleave<T, 1>(x[0], x[2], lanes), d = interleave<T, 1>(x[1], x[3], lanes);
      native::store(to + row * stride, interleave<T, 0>(a, b, lanes));
      native::store(to + (row + 1) * stride, interleave<T, 1>(a, b, lanes));
      native::store(to + (row + 2) * stride, interleave<T, 0>(c, d, lanes));
      native::store(to + (row + 3) * stride, interleave<T, 1>(c, d, lanes));
    }
  } else {
    transpose_tile(to, stride, from, from_stride, width, width);
  }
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
        transpose_whole_tile(to + row * stride + column, stride, source + row, step);
      for (; row < rows; row += width)
        transpose_tile(to + row * stride + column, stride, source + row, step, lesser(width, rows - row),
                       count);
    }
  }
}

#define LB_INSTANTIATE(T) template void copy_matrix(T*, i64, Matrix<T>, i64, i64);
LB_FOR_FLOATS(LB_INSTANTIATE)

}  // namespace lb
