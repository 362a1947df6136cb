// What a float32 matmul or convolution does to each block of its result while that is still in cache.
#pragma once

#include "latebind/program/core.h"

namespace lb {

enum class Activation { kNone, kClamp, kGelu, kSilu };

// The results [row, row + rows) x [column, column + columns) of a matrix. A pixel is a row.
struct Block {
  i64 row, rows, column, columns;
};

// activation(x * scale[column] + shift[column] + residual[row, column]), leaving out the parts that are null.
struct Epilogue {
  const f32 *scale = nullptr, *shift = nullptr;
  const f32* residual = nullptr;  // laid out like the result
  Activation activation = Activation::kNone;
  f32 low = 0, high = 0;  // of kClamp

  bool is_empty() const { return !scale && !shift && !residual && activation == Activation::kNone; }

  // `out` is the whole result, whose rows are `width` apart.
  void apply(f32* out, i64 width, Block block) const;
  void apply(f64*, i64, Block) const {}

  // To every row, shared among threads.
  template <class T>
  void apply(lb_host* host, T* out, i64 rows, i64 width) const {
    if (is_empty()) return;
    parallel_for(host, threads_for(host, 4. * rows * width), rows, 1, [&](i64 begin, i64 end, int) {
      apply(out, width, {begin, end - begin, 0, width});
    });
  }
};

}  // namespace lb
