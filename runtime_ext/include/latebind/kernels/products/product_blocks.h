// Batches of matrix products, and how a result is cut into tasks for threads.
#pragma once

#include "latebind/kernels/epilogue.h"
#include "latebind/kernels/products/gemm.h"
#include "latebind/kernels/products/shared_panels.h"
#include "latebind/program/weight_cache.h"

namespace lb::gemm {

// A few rows take as long as reading b does, however little they compute.
inline double work_of(i64 m, i64 n, i64 k) { return double(m + 3) * double(n + 3) * double(k + 1) / 8 + 50; }

// A packed weight, in memory of its own unless the host has it.
template <class T>
struct Panels : WeightCache::Entry {
  Panels(lb_panels shared, i64 count)
      : own(shared.data ? 0 : count),
        elements(shared.data ? static_cast<const T*>(shared.data) : own.get()),
        format(Format(shared.format)) {}
  HeapArray<T> own;
  const T* elements;
  Format format;
};

template <class T>
struct Batch {
  Product<T> first;
  i64 count, a_stride, b_stride;

  Product<T> operator[](i64 index) const {
    Product<T> product = first;
    product.out += index * first.m * first.n;
    product.a.data += index * a_stride;
    product.b.data += index * b_stride;
    return product;
  }

  int threads(const lb_host* host) const {
    return threads_for(host, count * work_of(first.m, first.n, first.k));
  }
  i64 matrices() const { return b_stride ? count : 1; }

  // What a WeightCache compares to tell whether its packed weights still apply.
  struct Key {
    i64 bias, b, row_stride, column_stride, k, n, matrices, b_stride;
  };
  Key key() const {
    const Matrix<T>& b = first.b;
    return {i64(first.addend), i64(b.data), b.row_stride, b.column_stride, first.k, first.n, matrices(), b_stride};
  }

  // Makes b its packed copy in the cache, which stays alive as long as the result does.
  WeightCache::Use<Panels<T>> pack_once(lb_host* host, WeightCache& cache) {
    auto packed = cache.get<Panels<T>>(key(), [&] {
      if (const lb_panels shared = pack_in_host(host); shared.data) return new Panels<T>(shared, 0);
      const Format format = narrowest_format();
      auto* const made = new Panels<T>({nullptr, i32(format)}, matrices() * matrix_size(format));
      pack_into(made->own, format);
      return made;
    });
    first.b = as_packed<T>(packed->elements, first.k, packed->format);
    first.is_packed = true, first.format = packed->format;
    if (b_stride) b_stride = matrix_size(packed->format);
    return packed;
  }

  i64 matrix_size(Format format) const { return packed_size<T>(first.n, first.k, format); }

  Format narrowest_format() const {
    const auto all_fit = [&](Format format) {
      for (i64 index = 0; index < matrices(); ++index)
        if (!fits(format, (*this)[index].b, first.k, first.n)) return false;
      return true;
    };
    if (all_fit(Format::kBfloat16)) return Format::kBfloat16;
    return all_fit(Format::kFloat16) ? Format::kFloat16 : Format::kFull;
  }

  void pack_into(T* panels, Format format) const {
    for (i64 index = 0; index < matrices(); ++index)
      pack(panels + index * matrix_size(format), (*this)[index].b, first.k, first.n, format);
  }

  lb_panels pack_in_host(lb_host* host) const {
    lb_shared_panels* const shared = shared_panels(host);
    if (!shared) return {};
    const Matrix<T>& b = first.b;
    const lb_panel_layout layout{b.data,  sizeof(T), kPanelWidth<T>, matrices(),     first.k,
                                 first.n, b_stride,  b.row_stride,   b.column_stride};
    const auto measure = [](const void* closure, int32_t* format) -> size_t {
      const Batch& batch = *static_cast<const Batch*>(closure);
      *format = i32(batch.narrowest_format());
      return batch.matrices() * batch.matrix_size(Format(*format)) * sizeof(T);
    };
    const auto fill = [](const void* closure, int32_t format, void* panels) {
      static_cast<const Batch*>(closure)->pack_into(static_cast<T*>(panels), Format(format));
    };
    return shared->get(shared, &layout, {this, measure, fill});
  }
};

template <class T>
void multiply_in_threads(lb_host* host, const Batch<T>& batch, const Epilogue& epilogue);

constexpr i64 kLeastRowsToRead = 48, kLeastRowsToPack = 144;

// Equal blocks of an m x n result, numbered row by row.
struct Blocks {
  i64 m, n, rows, columns;
  i64 across = ceil_div(n, columns), count = across * ceil_div(m, rows);

  Block operator[](i64 index) const {
    const i64 row = index / across * rows, column = index % across * columns;
    return {row, lesser(rows, m - row), column, lesser(columns, n - column)};
  }

  template <class T>
  static Blocks of(const Product<T>& p, int threads) {
    if (!p.goes_by_panels()) return largest(p.m, p.n, threads);
    return of_panels<T>(p.m, p.n, p.k, threads, p.needs_workspace() ? kLeastRowsToPack : kLeastRowsToRead);
  }

  // For a b that is taken a panel at a time: blocks whose rows of a stay in L2, and several for each thread.
  // Each block of rows reads all of b, or packs it, and needs `least_rows` to repay that.
  template <class T>
  static Blocks of_panels(i64 m, i64 n, i64 k, int threads, i64 least_rows) {
    constexpr i64 kCachedBytes = 256 << 10, kMostRows = 384, kMostColumns = 256;
    constexpr i64 kTasksPerThread = 12, kLeastProducts = 200000;
    const i64 most_rows = lesser(kMostRows, greater(least_rows, kCachedBytes / sizeof(T) / greater(k, 1)));
    i64 down = greater(1, (m + most_rows / 2) / most_rows);
    if (m >= threads * least_rows || n < 2 * threads * kPanelWidth<T>)
      down = ceil_div(down, threads) * threads;
    const i64 rows = lesser(m, even_block(m, ceil_div(m, down), kTileRows));
    const i64 shared = threads > 1 ? n * down / (threads * kTasksPerThread) : n;
    const i64 columns = greater(lesser(shared, kMostColumns), kLeastProducts / ((rows + 3) * (k + 1)));
    return {m, n, rows, even_block(n, greater(columns, 2 * kPanelWidth<T>), kPanelWidth<T>)};
  }

  // At most `count` blocks, with the least work in the largest.
  static Blocks largest(i64 m, i64 n, i64 count) {
    constexpr i64 kColumnMultiple = 16, kReadCost = 5;  // reading an operand costs as much as 5 more rows
    i64 rows = m, columns = n;
    for (i64 down = 1; count > 1 && down <= count; ++down) {
      const i64 r = ceil_div(m, down);
      const i64 c = lesser(n, even_block(n, ceil_div(n, count / down), kColumnMultiple));
      if ((r + kReadCost) * (c + kReadCost) < (rows + kReadCost) * (columns + kReadCost))
        rows = r, columns = c;
    }
    return {m, n, rows, columns};
  }
};

}  // namespace lb::gemm
