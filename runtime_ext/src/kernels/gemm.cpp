// Two register-blocked kernels. The outer-product kernel broadcasts a from where it lies and reads rows of b
// as vectors, from packed panels if b is large. The dot-product kernel reads both along k and packs nothing.
#include "latebind/kernels/products/gemm.h"

#include "latebind/kernels/products/half_panels.h"
#include "latebind/simd/tile.h"

namespace lb::gemm {
namespace {

using native::kGroup;
using native::kWidth;
using native::Register;

constexpr int kDenseSteps = 4, kCacheLine = 64;
constexpr int kDotRows = 3 * kRegisters / 16, kDotColumns = 4;

// Up to these numbers of rows, packing b does not pay, as measured with AVX2 and with AVX-512.
constexpr i64 kMostDotRows = 24, kMostStreamingRows = 18;

// A packed block of b takes at most 256 KiB, half of a small L2 cache.
constexpr i64 kBlockDepth = 256;
template <class T>
constexpr i64 kBlockWidth = 1024 / sizeof(T);

// A single panel is about the size of L1. Shorter ones measured slower, for all that they fit better.
constexpr i64 kPanelDepth = greater(256, 32768 / (kTileVectors * kRegisterBytes));

// Walks through the next part of b, a little for each step of a kernel, so that it is in cache when needed.
struct Prefetcher {
  const char* at;
  i64 step;

  Prefetcher(const void* start, i64 bytes) : at(static_cast<const char*>(start)), step(bytes) {}
  LB_INLINE void advance(int steps = 1) { __builtin_prefetch(at, 0, 2), at += steps * step; }
};

// In an unrolled loop, GCC would move the sums between registers and load b again for each row.
template <class T>
LB_INLINE void add_product(Register<T>& sum, Register<T> a, Register<T> b) {
#if LB_AVX
  if constexpr (kSame<T, f32>) asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  else asm("vfmadd231pd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
  sum = native::mul_add<T>(a, b, sum);
#endif
}

// Rows x Vectors registers of `out`. A Partial tile is one vector that ends at column p.n.
// A Dense one has a contiguous along k and b packed, and prefetches less often.
template <class T, int Rows, int Vectors, bool Partial, bool Dense = false>
LB_INLINE void outer_tile(const Product<T>& p, i64 row, i64 column, const T* a, const T* b,
                          Prefetcher& ahead) {
  const int rest = int(p.n - column);
  const auto load = [&](const T* at) LB_LAMBDA {
    return Partial ? native::load_first(at, rest) : native::load(at);
  };
  const i64 a_row = p.a.row_stride, a_step = Dense ? 1 : p.a.column_stride;
  const i64 b_step = Dense ? kPanelWidth<T> : p.b.row_stride;
  const i64 out_stride = p.out_stride, addend_stride = p.addend_stride;
  T* out = p.out + row * out_stride + column;

  Register<T> sums[Rows][Vectors];
  LB_UNROLL for (int r = 0; r < Rows; ++r) {
    if constexpr (kRegisterBytes == kCacheLine) {
      LB_UNROLL for (int v = 0; v < Vectors; ++v) __builtin_prefetch(out + r * out_stride + v * kWidth<T>, 1);
    } else if (!Dense) {
      __builtin_prefetch(out + r * out_stride + Vectors * kWidth<T> - 1, 1);
    }
    LB_UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = Register<T>{};
  }
  const auto step = [&]() LB_LAMBDA {
    Register<T> across[Vectors];
    LB_UNROLL for (int v = 0; v < Vectors; ++v) across[v] = load(b + v * kWidth<T>);
    LB_UNROLL for (int r = 0; r < Rows; ++r) {
      const Register<T> x = native::broadcast(a[r * a_row]);
      LB_UNROLL for (int v = 0; v < Vectors; ++v) add_product<T>(sums[r][v], x, across[v]);
    }
    a += a_step, b += b_step;
  };
  i64 left = p.k;
  for (; Dense && left >= kDenseSteps; left -= kDenseSteps) {
    ahead.advance(kDenseSteps);
    LB_UNROLL for (int i = 0; i < kDenseSteps; ++i) step();
  }
  for (; left > 0; --left) ahead.advance(), step();
  if (p.addend) {
    const T* addend = p.addend + row * addend_stride + column;
    LB_UNROLL for (int r = 0; r < Rows; ++r, addend += addend_stride)
      LB_UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] += load(addend + v * kWidth<T>);
  }
  LB_UNROLL for (int r = 0; r < Rows; ++r, out += out_stride) {
    if constexpr (Partial) native::store_first<T>(out, sums[r][0], rest);
    else LB_UNROLL for (int v = 0; v < Vectors; ++v) native::store(out + v * kWidth<T>, sums[r][v]);
  }
}

// Rows whole rows of `out`. Each kPanelWidth columns of b start `panel_stride` after those before.
template <class T, int Rows>
void outer_rows(const Product<T>& p, i64 row, const T* a, i64 panel_stride, Prefetcher& prefetcher) {
  Prefetcher ahead = prefetcher;
  const T* b = p.b.data;
  i64 column = 0;
  for (; column + kPanelWidth<T> <= p.n; column += kPanelWidth<T>, b += panel_stride)
    outer_tile<T, Rows, kTileVectors, false>(p, row, column, a, b, ahead);
  if (kTileVectors > 2 && column + 2 * kWidth<T> <= p.n) {
    outer_tile<T, Rows, 2, false>(p, row, column, a, b, ahead);
    column += 2 * kWidth<T>, b += 2 * kWidth<T>;
  }
  if (column + kWidth<T> <= p.n) {
    outer_tile<T, Rows, 1, false>(p, row, column, a, b, ahead);
    column += kWidth<T>, b += kWidth<T>;
  }
  if (column < p.n) outer_tile<T, Rows, 1, true>(p, row, column, a, b, ahead);
  prefetcher = ahead;
}

// Short tiles wait on their own sums, so the last two share their rows evenly.
i64 next_tile_rows(i64 left, i64 most) {
  return left <= most ? left : left < 2 * most ? (left + 1) / 2 : most;
}

template <class T>
void outer_products(const Product<T>& p, i64 panel_stride, Prefetcher& ahead) {
  static constexpr decltype(&outer_rows<T, 1>) kernels[kTileRows] = {outer_rows<T, 1>, outer_rows<T, 2>,
                                                                     outer_rows<T, 3>, outer_rows<T, 4>,
                                                                     outer_rows<T, 5>, outer_rows<T, 6>};
  // Far-apart columns of a would evict each other from L1 before the next panel reads them again.
  const bool pack_a = p.a.row_stride == 1 && p.a.column_stride >= 128 && p.k > 8 && p.k <= kBlockDepth &&
                      p.n > 2 * kPanelWidth<T>;
  T packed[kBlockDepth * kTileRows];
  Product<T> with_packed = p;
  with_packed.a = {packed, 1, kTileRows};
  for (i64 row = 0, rows; row < p.m; row += rows) {
    rows = next_tile_rows(p.m - row, kTileRows);
    const T* a = p.a.from(row, 0).data;
    if (pack_a && rows == kTileRows) {
      for (i64 i = 0; i < p.k; ++i)
        memcpy(packed + i * kTileRows, a + i * p.a.column_stride, kTileRows * sizeof(T));
      kernels[rows - 1](with_packed, row, packed, panel_stride, ahead);
    } else {
      kernels[rows - 1](p, row, a, panel_stride, ahead);
    }
  }
}

// Whole tiles down one panel, without the overhead of other strides and edges. Returns the rows that it did.
template <class T>
i64 dense_tiles(const Product<T>& product, Prefetcher& prefetcher) {
  const Product<T> p = product;
  Prefetcher ahead = prefetcher;
  if (p.n < kPanelWidth<T> || p.a.column_stride != 1 || ahead.step * kDenseSteps > kCacheLine) return 0;
  i64 row = 0;
  for (; next_tile_rows(p.m - row, kTileRows) == kTileRows; row += kTileRows)
    outer_tile<T, kTileRows, kTileVectors, false, true>(p, row, 0, p.a.from(row, 0).data, p.b.data, ahead);
  prefetcher = ahead;
  return row;
}

// Rows x kDotColumns elements of `out`, whose columns are `gap` apart.
template <class T, int Rows>
LB_INLINE void dot_tile(const Product<T>& p, i64 row, i64 column, i64 gap, Prefetcher& ahead) {
  const T *a[Rows], *b[kDotColumns];
  Register<T> sums[Rows][kDotColumns];
  LB_UNROLL for (int c = 0; c < kDotColumns; ++c) b[c] = p.b.from(0, lesser(column + c * gap, p.n - 1)).data;
  LB_UNROLL for (int r = 0; r < Rows; ++r) {
    a[r] = p.a.from(row + r, 0).data;
    LB_UNROLL for (int c = 0; c < kDotColumns; ++c) sums[r][c] = Register<T>{};
  }
  const auto step = [&](i64 i, auto load) LB_LAMBDA {
    Register<T> down[Rows];
    LB_UNROLL for (int r = 0; r < Rows; ++r) down[r] = native::in_register<T>(load(a[r] + i));
    LB_UNROLL for (int c = 0; c < kDotColumns; ++c) {
      const Register<T> x = Rows == 1 ? load(b[c] + i) : native::in_register<T>(load(b[c] + i));
      LB_UNROLL for (int r = 0; r < Rows; ++r) sums[r][c] = native::mul_add<T>(down[r], x, sums[r][c]);
    }
  };
  const i64 whole = p.k / kWidth<T> * kWidth<T>;
  if (whole < p.k)
    step(whole, [&](const T* at) LB_LAMBDA { return native::load_first(at, int(p.k - whole)); });
  for (i64 i = 0; i < whole; i += kWidth<T>) {
    if (Rows > 1) ahead.advance();
    step(i, [](const T* at) LB_LAMBDA { return native::load(at); });
  }
  LB_UNROLL for (int r = 0; r < Rows; ++r) {
    T* const out = p.out + (row + r) * p.out_stride;
    const T* const addend = p.addend ? p.addend + (row + r) * p.addend_stride : nullptr;
    LB_UNROLL for (int c = 0; c < kDotColumns; c += kGroup<T>) {
      const Register<T> x = native::lane_sums<T>(sums[r] + c);
      LB_UNROLL for (int lane = 0; lane < kGroup<T>; ++lane) {
        const i64 at = column + (c + lane) * gap;
        if (at < p.n) out[at] = addend ? x[lane] + addend[at] : x[lane];
      }
    }
  }
}

// The `gap` tiles that cover the columns from `first` on.
template <class T, int Rows>
void dot_tiles(const Product<T>& product, i64 row, i64 first, i64 gap, Prefetcher& prefetcher) {
  const Product<T> p = product;
  Prefetcher ahead = prefetcher;
  for (i64 column = first; column < first + gap; ++column) dot_tile<T, Rows>(p, row, column, gap, ahead);
  prefetcher = ahead;
}

template <class T, int... I>
void dot_products(const Product<T>& p, native::Indices<I...>) {
  static constexpr decltype(&dot_tiles<T, 1>) kernels[] = {dot_tiles<T, I + 1>...};
  const i64 tiles = ceil_div(p.m, kDotRows);
  if (tiles == 1) {
    // Far-apart columns read b as a few long sequences, which the hardware prefetches. Neighbours would
    // interleave short ones, and get half the bandwidth of L2.
    Prefetcher idle(p.b.data, 0);
    return kernels[p.m - 1](p, 0, 0, ceil_div(p.n, kDotColumns), idle);
  }
  // While one set of b's columns is in use, the tiles share the work of fetching the next.
  const i64 ahead_step = p.b.column_stride == p.k ? ceil_div(kDotColumns * kRegisterBytes, tiles) : 0;
  for (i64 column = 0; column < p.n; column += kDotColumns) {
    Prefetcher ahead(p.b.from(0, column + kDotColumns).data, ahead_step);
    for (i64 row = 0, rows; row < p.m; row += rows) {
      rows = next_tile_rows(p.m - row, kDotRows);
      kernels[rows - 1](p, row, column, 1, ahead);
    }
  }
}

// Summing lanes costs for each result, and packing for each element of b.
template <class T>
bool prefers_dot(const Product<T>& p) {
  if (p.a.column_stride != 1 || p.b.row_stride != 1 || p.k < kWidth<T>) return false;
  if (p.n < kWidth<T>) return p.k >= 4 * kWidth<T>;
  return p.m <= kMostDotRows && p.m * kWidth<T> <= p.k;
}

template <class T>
void multiply_by_dots(const Product<T>& p) {
  constexpr i64 kRows = 24;
  const i64 depth = even_block(p.k, 4096 / sizeof(T), kWidth<T>);
  for (i64 row = 0; row < p.m; row += kRows) {
    const Product<T> rows = p.block(row, lesser(kRows, p.m - row), 0, p.n);
    for (i64 i = 0; i < p.k; i += depth)
      dot_products(rows.terms(i, lesser(depth, p.k - i)), native::UpTo<kDotRows>{});
  }
}

// Each panel of b meets every row of a. The tiles share the work of fetching the next, which follows it in
// memory both when b is packed and when it is the weight of a linear layer. S is the type that b is stored in.
template <class T, class S = T>
void multiply_by_panels(const Product<T>& p, T* workspace) {
  constexpr i64 width = kPanelWidth<T>;
  const i64 depth = even_block(p.k, kPanelDepth, kWidth<T>);
  const bool adjacent = p.is_packed || p.b.column_stride == p.k;
  const i64 ahead_step = adjacent ? ceil_div(width * sizeof(S), ceil_div(p.m, kTileRows)) : 0;
  for (i64 column = 0; column < p.n; column += width) {
    const Product<T> columns = p.block(0, p.m, column, lesser(width, p.n - column));
    for (i64 i = 0; i < p.k; i += depth) {
      Product<T> part = columns.terms(i, lesser(depth, p.k - i));
      const T* const next = kIsHalf<S> ? part.b.from(part.k, 0).data
                                       : columns.b.data + (i + (p.is_packed ? greater(depth, 128) : p.k)) * width;
      Prefetcher ahead(next, ahead_step);
      if constexpr (kIsHalf<S>) {
        if (p.m <= kTileRows && part.n == width) {
          halves::multiply_few_rows<S>(part);
          continue;
        }
        halves::widen<S>(workspace, part.b.data, part.k);  // for several tiles to share
        part.b = as_packed<T>(workspace, part.k);
      } else if (!p.is_packed) {
        copy_matrix(workspace, width, part.b, part.k, part.n);
        part.b = as_packed<T>(workspace, part.k);
      }
      const i64 done = dense_tiles(part, ahead);
      if (done < p.m) outer_products(part.block(done, p.m - done, 0, part.n), 0, ahead);
    }
  }
}

template <class T>
constexpr bool kHasHalves = kSame<T, f32> && halves::kAreFast;

// Packs b in blocks that stay in L2, and each tile's rows of a meet all of a block.
template <class T>
void multiply_by_blocks(const Product<T>& p, T* workspace) {
  const i64 width = even_block(p.n, kBlockWidth<T>, kPanelWidth<T>);
  const i64 depth = even_block(p.k, kBlockDepth, kWidth<T>);
  Prefetcher idle(workspace, 0);
  for (i64 column = 0; column < p.n; column += width) {
    const Product<T> columns = p.block(0, p.m, column, lesser(width, p.n - column));
    for (i64 i = 0; i < p.k; i += depth) {
      Product<T> block = columns.terms(i, lesser(depth, p.k - i));
      pack(workspace, block.b, block.k, block.n);
      block.b = as_packed<T>(workspace, block.k);
      outer_products(block, block.k * kPanelWidth<T>, idle);
    }
  }
}

}  // namespace

template <class T>
bool fits(Format format, Matrix<T> b, i64 k, i64 n) {
  if constexpr (kHasHalves<T>) {
    if (format == Format::kBfloat16) return halves::fits<bf16>(b, k, n);
    if (format == Format::kFloat16) return halves::fits<f16>(b, k, n);
  }
  return format == Format::kFull;
}

template <class T>
void pack(T* panels, Matrix<T> b, i64 k, i64 n, [[maybe_unused]] Format format) {
  if constexpr (kHasHalves<T>) {
    if (format == Format::kBfloat16) return halves::pack<bf16>(panels, b, k, n);
    if (format == Format::kFloat16) return halves::pack<f16>(panels, b, k, n);
  }
  constexpr int width = kPanelWidth<T>;
  i64 column = 0;
  if (b.column_stride == 1) {  // several rows at a time, to read and write in long runs
    constexpr i64 kRun = 8;
    column = n / width * width;
    for (i64 first = 0; first < k; first += kRun)
      for (i64 j = 0; j < column; j += width)
        for (i64 i = first; i < lesser(k, first + kRun); ++i)
          LB_UNROLL for (int v = 0; v < width; v += kWidth<T>)
            native::store(panels + j * k + i * width + v, native::load(b.from(i, 0).data + j + v));
  }
  for (; column < n; column += width)
    copy_matrix(panels + column * k, width, b.from(0, column), k, lesser(width, n - column));
}

template <class T>
i64 workspace_size(i64 n, i64 k) {
  const i64 block = packed_size<T>(lesser(n, kBlockWidth<T>), lesser(k, kBlockDepth));
  return greater(block, packed_size<T>(1, lesser(k, kPanelDepth)));
}

template <class T>
void multiply_in_place(const Product<T>& product) {
  Prefetcher idle(product.b.data, 0);
  outer_products(product, kPanelWidth<T>, idle);
}

template <class T>
void multiply(const Product<T>& p, T* workspace) {
  if (p.m == 0 || p.n == 0) return;
  if (p.k == 0) return multiply_in_place(p);
  if constexpr (kHasHalves<T>) {
    if (p.format == Format::kBfloat16) return multiply_by_panels<T, bf16>(p, workspace);
    if (p.format == Format::kFloat16) return multiply_by_panels<T, f16>(p, workspace);
  }
  if (p.is_packed) return multiply_by_panels(p, workspace);
  if (prefers_dot(p)) return multiply_by_dots(p);
  if (p.b.column_stride == 1 || p.n == 1) {
    const bool compact = p.b.row_stride * lesser(p.k, kBlockDepth) * i64(sizeof(T)) <= 16384;
    if (compact || p.m <= kMostStreamingRows) {
      // A few rows of b at a time stream from memory as sequences, which the hardware prefetches.
      const i64 depth = compact ? kBlockDepth : 16;
      for (i64 i = 0; i < p.k; i += depth) multiply_in_place(p.terms(i, lesser(depth, p.k - i)));
      return;
    }
  }
  p.goes_by_panels() ? multiply_by_panels(p, workspace) : multiply_by_blocks(p, workspace);
}

#define LB_INSTANTIATE(T)                              \
  template bool fits(Format, Matrix<T>, i64, i64);     \
  template void pack(T*, Matrix<T>, i64, i64, Format); \
  template i64 workspace_size<T>(i64, i64);            \
  template void multiply_in_place(const Product<T>&);  \
  template void multiply(const Product<T>&, T*);
LB_FOR_FLOATS(LB_INSTANTIATE)

}  // namespace lb::gemm
