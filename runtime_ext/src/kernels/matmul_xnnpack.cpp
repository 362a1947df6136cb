#include "latebind/kernels/products/matmul_xnnpack.h"

#if LB_FLOATS_IN_XNNPACK
#include "latebind/kernels/xnnpack.h"

namespace lb {
namespace {

// Constant weights, as one XNNPACK operator for each slice of columns so that threads can share few rows.
struct PackedSlices : WeightCache::Entry {
  explicit PackedSlices(i64 count) : pools(new xnnpack::OperatorPool[count]) {}
  ~PackedSlices() override { delete[] pools; }
  xnnpack::OperatorPool* pools;
};

// What makes a copy of a slice's operator.
auto creator(const xnnpack::Api& api, xnnpack::OperatorPool& pool, const gemm::Product<f32>& p) {
  return [&api, &pool, p](xnnpack::WeightStore* store, xnnpack::Operator* made) {
    const HeapArray<f32> weight(p.n * p.k), bias(p.n);
    if (!pool.is_packed()) {
      copy_matrix<f32>(weight, p.k, p.b.transposed(), p.n, p.k);
      for (i64 i = 0; i < p.n; ++i) bias[i] = p.addend ? p.addend[i] : 0;
    }
    return api.create_fully_connected_nc_f32(p.k, p.n, p.k, p.out_stride, weight, bias, -xnnpack::kUnbounded,
                                             xnnpack::kUnbounded, 0, store, made);
  };
}

void run_slice(const xnnpack::Api& api, xnnpack::OperatorPool& pool, const gemm::Product<f32>& p) {
  const xnnpack::OperatorPool::Loan op(pool, api, creator(api, pool, p));
  xnnpack::check(api.reshape_fully_connected_nc_f32(op, p.m, nullptr));
  xnnpack::check(api.setup_fully_connected_nc_f32(op, p.a.data, p.out));
  xnnpack::check(api.run_operator(op, nullptr));
}

}  // namespace

void multiply_in_xnnpack(lb_host* host, gemm::Batch<f32> batch, WeightCache& cache,
                         const Epilogue& epilogue) {
  const xnnpack::Api& api = xnnpack::require(host);
  gemm::Product<f32>& p = batch.first;
  const i64 m = p.m, n = p.n, k = p.k;

  // An operator's input stride is fixed, so other layouts are copied. Of the rest, only the last strips are.
  constexpr i64 kRowMultiple = 6;
  const bool is_dense = p.a.column_stride == 1 && p.a.row_stride == k;
  const i64 last_rows = ceil_div(xnnpack::kOverRead, k * sizeof(f32));
  const i64 in_place = is_dense ? greater(m - last_rows, 0) / kRowMultiple * kRowMultiple : 0;
  const i64 copied = m - in_place;
  const Scratch<f32> copies(host, batch.count * copied * k);
  for (i64 index = 0; index < batch.count; ++index)
    copy_matrix(copies + index * copied * k, k, batch[index].block(in_place, copied, 0, n).a, copied, k);

  const i64 width = 64 * greater(1, 128 / k), slices = ceil_div(n, width), strips = ceil_div(m, kRowMultiple);
  const i64 matrices = batch.matrices();
  const auto packed =
      cache.get<PackedSlices>(batch.key(), [&] { return new PackedSlices(matrices * slices); });
  for (i64 slice = 0; slice < matrices * slices; ++slice) {
    const i64 column = slice % slices * width;
    const auto part = batch[slice / slices].block(0, m, column, lesser(width, n - column));
    packed->pools[slice].stock(host->threads, api, creator(api, packed->pools[slice], part), [](auto) {});
  }
  parallel_for(host, batch.threads(host), batch.count * slices * strips, 1, [&](i64 begin, i64 end, int) {
    for (i64 task = begin, taken; task < end; task += taken) {
      const i64 slice = task / strips, row = task % strips * kRowMultiple, column = slice % slices * width;
      taken = lesser(end - task, (row < in_place ? in_place / kRowMultiple : strips) - task % strips);
      const i64 rows = lesser(taken * kRowMultiple, m - row), columns = lesser(width, n - column);
      auto part = batch[slice / slices].block(row, rows, column, columns);
      if (row >= in_place) part.a = {copies + (slice / slices * copied + row - in_place) * k, k, 1};
      run_slice(api, packed->pools[slice % (matrices * slices)], part);
      epilogue.apply(p.out, n, {slice / slices * m + row, rows, column, columns});
    }
  });
}

}  // namespace lb
#endif
