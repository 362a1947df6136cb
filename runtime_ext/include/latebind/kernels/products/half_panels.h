// Panels of f32 weights in a 16-bit format S. They give the same bits as full ones, for half the reading.
#pragma once

#include "latebind/kernels/products/gemm.h"
#include "latebind/simd/tile.h"

namespace lb::gemm::halves {

#if LB_F16_INSTRUCTIONS
constexpr bool kAreFast = true;
#else
constexpr bool kAreFast = false;
#endif

constexpr int kWidth = kPanelWidth<f32>, kVectors = kWidth / kLanes;

// Calls each(row, column, vector) for b's panels, padded with zeros, for as long as that returns true.
template <class Each>
bool for_each_vector(Matrix<f32> b, i64 k, i64 n, const Each& each) {
  constexpr i64 kRows = 32;
  for (i64 column = 0; column < n; column += kWidth) {
    f32 part[kRows][kWidth] = {};
    for (i64 first = 0; first < k; first += kRows) {
      const i64 rows = lesser(kRows, k - first);
      copy_matrix(part[0], kWidth, b.from(first, column), rows, lesser(kWidth, n - column));
      for (i64 row = 0; row < rows; ++row)
        for (int at = 0; at < kWidth; at += kLanes)
          if (!each(first + row, column + at, load(part[row] + at, AllLanes{}))) return false;
    }
  }
  return true;
}

template <class S>
bool fits(Matrix<f32> b, i64 k, i64 n) {
  return for_each_vector(b, k, n, [](i64, i64, Vec<f32> x) {
    return !any(bits_of(narrow<S>(x)) != bits_of(x));
  });
}

template <class S>
void pack(f32* panels, Matrix<f32> b, i64 k, i64 n) {
  for_each_vector(b, k, n, [&](i64 row, i64 column, Vec<f32> x) {
    S* const panel = reinterpret_cast<S*>(panels + column / kWidth * kWidth * ceil_div(k, 2));
    return store(panel + row * kWidth + column % kWidth, x, AllLanes{}), true;
  });
}

// The next rows are fetched meanwhile, as the processor's own prefetching stops at each page.
template <class S>
LB_INLINE void load_row(Vec<f32> (&row)[kVectors], const S* from) {
  constexpr int kBytesAhead = 2048, kCacheLine = 64;
  LB_UNROLL for (int at = 0; at < kWidth * int(sizeof(S)); at += kCacheLine)
    __builtin_prefetch(reinterpret_cast<const char*>(from) + kBytesAhead + at);
  LB_UNROLL for (int v = 0; v < kVectors; ++v) row[v] = load(from + v * kLanes, AllLanes{});
}

template <class S>
void widen(f32* to, const f32* panel, i64 k) {
  const S* from = reinterpret_cast<const S*>(panel);
  for (i64 i = 0; i < k; ++i, from += kWidth, to += kWidth) {
    Vec<f32> row[kVectors];
    load_row(row, from);
    LB_UNROLL for (int v = 0; v < kVectors; ++v) store(to + v * kLanes, row[v], AllLanes{});
  }
}

// A product of Rows rows and one whole panel, which is widened in registers.
template <class S, int Rows>
void multiply_tile(const Product<f32>& p) {
  const S* b = reinterpret_cast<const S*>(p.b.data);
  const f32* a = p.a.data;
  const i64 a_row = p.a.row_stride, a_step = p.a.column_stride;
  native::Register<f32> sums[Rows][kVectors] = {};
  for (i64 left = p.k; left > 0; --left, a += a_step, b += kWidth) {
    Vec<f32> across[kVectors];
    load_row(across, b);
    LB_UNROLL for (int r = 0; r < Rows; ++r) {
      const native::Register<f32> x = native::broadcast(a[r * a_row]);
      LB_UNROLL for (int v = 0; v < kVectors; ++v)
        sums[r][v] = native::mul_add<f32>(x, across[v].parts[0], sums[r][v]);
    }
  }
  LB_UNROLL for (int r = 0; r < Rows; ++r) {
    LB_UNROLL for (int v = 0; v < kVectors; ++v) {
      if (p.addend) sums[r][v] += native::load(p.addend + r * p.addend_stride + v * kLanes);
      native::store(p.out + r * p.out_stride + v * kLanes, sums[r][v]);
    }
  }
}

template <class S>
void multiply_few_rows(const Product<f32>& p) {
  static constexpr decltype(&multiply_tile<S, 1>) kernels[kTileRows] = {
      multiply_tile<S, 1>, multiply_tile<S, 2>, multiply_tile<S, 3>,
      multiply_tile<S, 4>, multiply_tile<S, 5>, multiply_tile<S, 6>};
  kernels[p.m - 1](p);
}

}  // namespace lb::gemm::halves
