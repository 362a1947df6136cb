// Chooses among XNNPACK, the host's BLAS and our own kernels, and shares a product among threads.
#include "latebind/matmul.h"

#include "latebind/gemm.h"
#include "latebind/xnnpack.h"

namespace lb {
namespace {

template <class T>
struct Batch {
  gemm::Product<T> first;
  i64 count, a_stride, b_stride;

  gemm::Product<T> operator[](i64 index) const {
    gemm::Product<T> product = first;
    product.out += index * first.m * first.n;
    product.a.data += index * a_stride;
    product.b.data += index * b_stride;
    return product;
  }

  // A few rows take as long as reading b does, however little they compute.
  int threads(const lb_host* host) const {
    const double each = double(first.m + 3) * double(first.n + 3) * double(first.k + 1) / 8 + 50;
    return threads_for(host, count * each);
  }
};

// Cuts a product into rows x columns blocks, for the least work in the largest.
struct Grid {
  i64 rows, columns;

  Grid(i64 m, i64 n, i64 blocks) : rows(m), columns(n) {
    constexpr i64 kColumnMultiple = 16, kReadCost = 5;  // reading an operand costs as much as 5 more rows
    for (i64 down = 1; blocks > 1 && down <= blocks; ++down) {
      const i64 r = ceil_div(m, down);
      const i64 c = lesser(n, ceil_div(ceil_div(n, blocks / down), kColumnMultiple) * kColumnMultiple);
      if ((r + kReadCost) * (c + kReadCost) < (rows + kReadCost) * (columns + kReadCost))
        rows = r, columns = c;
    }
  }
};

template <class T>
void multiply_in_threads(lb_host* host, const Batch<T>& batch) {
  const i64 m = batch.first.m, n = batch.first.n;
  const int threads = batch.threads(host);
  const bool whole = batch.count % threads == 0 || batch.count >= 4 * threads;
  const Grid grid(m, n, whole ? 1 : threads);
  const i64 across = ceil_div(n, grid.columns), blocks = ceil_div(m, grid.rows) * across;
  const i64 workspace = gemm::workspace_size<T>(grid.columns, batch.first.k);
  const Scratch<T> workspaces(host, threads * workspace);
  parallel_for(host, threads, batch.count * blocks, 1, [&](i64 begin, i64 end, int thread) {
    T* own = workspaces + thread * workspace;
    for (i64 task = begin; task < end; ++task) {
      if (blocks == 1) {
        gemm::multiply(batch[task], own);
        continue;
      }
      const i64 row = task % blocks / across * grid.rows, column = task % across * grid.columns;
      const i64 rows = lesser(grid.rows, m - row), columns = lesser(grid.columns, n - column);
      gemm::multiply(batch[task / blocks].block(row, rows, column, columns), own);
    }
  });
}

// From this size in every dimension our kernels gain nothing on the library that eager uses.
constexpr i64 kLeastForBlas = 512;

// Returns false, having done nothing, if there is no BLAS or it cannot take these strides.
template <class T>
bool multiply_in_blas(lb_host* host, const Batch<T>& batch) {
  struct Operand {
    char transposed;
    int stride;  // 0 if unusable
  };
  const auto describe = [](Matrix<T> x, i64 rows, i64 columns) -> Operand {
    if (greater(x.row_stride, x.column_stride) > INT32_MAX) return {};
    if (x.column_stride == 1 && x.row_stride >= columns) return {'N', int(x.row_stride)};
    if (x.row_stride == 1 && x.column_stride >= rows) return {'T', int(x.column_stride)};
    return {};
  };
  const gemm::Product<T>& p = batch.first;
  const Operand a = describe(p.a, p.m, p.k), b = describe(p.b, p.k, p.n);
  if (!a.stride || !b.stride || greater(p.m, greater(p.n, p.k)) > INT32_MAX || !host->find_symbol)
    return false;
  using Gemm = void (*)(const char*, const char*, const int*, const int*, const int*, const T*, const T*,
                        const int*, const T*, const int*, const T*, T*, const int*);
  const auto blas = reinterpret_cast<Gemm>(host->find_symbol(host, sizeof(T) == 4 ? "sgemm_" : "dgemm_"));
  if (!blas) return false;

  const int m = int(p.m), n = int(p.n), k = int(p.k);
  const T one = 1, keep = p.addend ? 1 : 0;
  for (i64 index = 0; index < batch.count; ++index) {
    const gemm::Product<T> each = batch[index];
    if (p.addend) copy_matrix<T>(each.out, n, {p.addend, 0, 1}, m, n);
    // BLAS is column-major, so it is given the transposed product.
    blas(&b.transposed, &a.transposed, &n, &m, &k, &one, each.b.data, &b.stride, each.a.data, &a.stride,
         &keep, each.out, &n);
  }
  return true;
}

// Constant weights, as one XNNPACK operator for each slice of columns so that threads can share few rows.
struct PackedSlices : WeightCache::Entry {
  explicit PackedSlices(i64 count) : pools(new xnnpack::OperatorPool[count]) {}
  ~PackedSlices() override { delete[] pools; }
  xnnpack::OperatorPool* pools;
};

void run_slice(const xnnpack::Api& api, xnnpack::OperatorPool& pool, const gemm::Product<f32>& p) {
  const xnnpack::OperatorPool::Loan op(pool, api, [&](xnnpack::WeightStore* store, xnnpack::Operator* made) {
    const HeapArray<f32> weight(p.n * p.k), bias(p.n);
    if (!pool.is_packed()) {
      copy_matrix<f32>(weight, p.k, p.b.transposed(), p.n, p.k);
      for (i64 i = 0; i < p.n; ++i) bias[i] = p.addend ? p.addend[i] : 0;
    }
    return api.create_fully_connected_nc_f32(p.k, p.n, p.k, p.out_stride, weight, bias, -xnnpack::kUnbounded,
                                             xnnpack::kUnbounded, 0, store, made);
  });
  xnnpack::check(api.reshape_fully_connected_nc_f32(op, p.m, nullptr));
  xnnpack::check(api.setup_fully_connected_nc_f32(op, p.a.data, p.out));
  xnnpack::check(api.run_operator(op, nullptr));
}

void multiply_frozen(lb_host* host, Batch<f32> batch, WeightCache& cache) {
  const xnnpack::Api& api = xnnpack::require(host);
  gemm::Product<f32>& p = batch.first;
  const i64 m = p.m, n = p.n, k = p.k;

  // An operator's input stride is fixed, so other layouts are copied, as is an input that ends a page.
  bool direct = p.a.column_stride == 1 && (p.a.row_stride == k || m == 1);
  for (i64 index = 0; direct && index < batch.count; ++index)
    direct = xnnpack::can_over_read(batch[index].a.data + m * k);
  const Scratch<f32> dense(host, direct ? 0 : batch.count * m * k);
  if (!direct) {
    for (i64 index = 0; index < batch.count; ++index)
      copy_matrix(dense + index * m * k, k, batch[index].a, m, k);
    p.a = {dense, k, 1}, batch.a_stride = m * k;
  }

  constexpr i64 kRowMultiple = 6;
  const i64 width = 64 * greater(1, 128 / k), slices = ceil_div(n, width), strips = ceil_div(m, kRowMultiple);
  const i64 matrices = batch.b_stride ? batch.count : 1;
  const i64 key[] = {i64(p.b.data), i64(p.addend), matrices, batch.b_stride, k, p.b.row_stride, n,
                     p.b.column_stride};
  const auto packed = cache.get<PackedSlices>(key, [&] { return new PackedSlices(matrices * slices); });
  parallel_for(host, batch.threads(host), batch.count * slices * strips, 1, [&](i64 begin, i64 end, int) {
    for (i64 task = begin, taken; task < end; task += taken) {
      const i64 slice = task / strips, row = task % strips * kRowMultiple, column = slice % slices * width;
      taken = lesser(end - task, strips - task % strips);
      const i64 rows = lesser(taken * kRowMultiple, m - row), columns = lesser(width, n - column);
      run_slice(api, packed->pools[slice % (matrices * slices)],
                batch[slice / slices].block(row, rows, column, columns));
    }
  });
}

}  // namespace

template <class T>
void matmul(lb_host* host, View<T, 3> out, View<const T, 3> a, View<const T, 3> b, const T* bias,
            WeightCache* frozen) {
  const i64 count = out.size[0], m = out.size[1], n = out.size[2], k = a.size[2];
  if (count == 0 || m == 0 || n == 0) return;
  // The stride of a dimension of size 1 means nothing, and 1 opens the most paths.
  const auto matrix = [](View<const T, 3> x) -> Matrix<T> {
    return {x.data, x.size[1] == 1 ? 1 : x.stride[1], x.size[2] == 1 ? 1 : x.stride[2]};
  };
  Batch<T> batch{{m, n, k, out.data, n, matrix(a), matrix(b), bias, 0}, count,
                 a.size[0] > 1 ? a.stride[0] : 0, b.size[0] > 1 ? b.stride[0] : 0};
  gemm::Product<T>& p = batch.first;
  if (count > 1 && batch.b_stride == 0 && (m == 1 || batch.a_stride == m * p.a.row_stride)) {
    if (m == 1) p.a.row_stride = batch.a_stride;
    p.m *= count, batch.count = 1;
  }

  if constexpr (sizeof(T) == sizeof(f32))
    if (frozen && k > 0) return multiply_frozen(host, batch, *frozen);
  if (lesser(p.m, lesser(n, k)) >= kLeastForBlas && multiply_in_blas(host, batch)) return;
  if (n == 1 && !bias) {  // the kernels prefer one row to one column
    batch = {{1, p.m, k, out.data, p.m, p.b.transposed(), p.a.transposed()}, batch.count, batch.b_stride,
             batch.a_stride};
  }
  multiply_in_threads(host, batch);
}

template void matmul(lb_host*, View<f32, 3>, View<const f32, 3>, View<const f32, 3>, const f32*,
                     WeightCache*);
template void matmul(lb_host*, View<f64, 3>, View<const f64, 3>, View<const f64, 3>, const f64*,
                     WeightCache*);

}  // namespace lb
