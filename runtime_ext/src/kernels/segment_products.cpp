#include "latebind/kernels/products/segment_products.h"

#include "latebind/kernels/products/product_blocks.h"
#include "latebind/program/tasks.h"

namespace lb {
namespace {

using gemm::Blocks;
using gemm::Product;

// A thread takes a small product whole, so it alone reads that matrix. Only large ones are cut up.
template <class T, class ProductOf>
void multiply_side_by_side(lb_host* host, i64 count, i64 workspace, const ProductOf& product_of) {
  const auto work = [](const Product<T>& p) { return p.m ? gemm::work_of(p.m, p.n, p.k) : 0; };
  double total = 0;
  for (i64 index = 0; index < count; ++index) total += work(product_of(index));
  const int threads = threads_for(host, total);
  const auto blocks_of = [&](const Product<T>& p) {
    constexpr int kLeastTasksPerThread = 8;
    return Blocks::of(p, work(p) * threads * kLeastTasksPerThread > total ? threads : 1);
  };

  const Scratch<i64> tasks_before(host, count + 1);
  tasks_before[0] = 0;
  for (i64 index = 0; index < count; ++index) {
    const Product<T> p = product_of(index);
    tasks_before[index + 1] = tasks_before[index] + (p.m ? blocks_of(p).count : 0);
  }
  const Scratch<T> workspaces(host, threads * workspace);
  share_tasks(host, threads, tasks_before[count], [&](i64 task, int thread) {
    i64 index = 0;
    for (i64 end = count; end - index > 1;) {
      const i64 middle = (index + end) / 2;
      (tasks_before[middle] <= task ? index : end) = middle;
    }
    const Product<T> p = product_of(index);
    const Block block = blocks_of(p)[task - tasks_before[index]];
    multiply(p.block(block.row, block.rows, block.column, block.columns), workspaces + thread * workspace);
  });
}

}  // namespace

template <class T>
void segment_matmul(lb_host* host, View<T, 2> out, View<const T, 2> rows, View<const T, 3> matrices,
                    const i64* offsets, WeightCache* frozen) {
  const i64 count = matrices.size[0], m = out.size[0], n = out.size[1], k = rows.size[1];
  if (m == 0 || n == 0) return;
  memset(out.data, 0, offsets[0] * n * sizeof(T));
  memset(out.data + offsets[count] * n, 0, (m - offsets[count]) * n * sizeof(T));
  gemm::Batch<T> batch{{m, n, k, out.data, n, last_matrix(rows), last_matrix(matrices)}, count, 0,
                       matrices.stride[0]};
  const auto multiply_all = [&] {
    const i64 workspace = batch.first.needs_workspace() ? gemm::workspace_size<T>(n, k) : 0;
    multiply_side_by_side<T>(host, count, workspace, [&](i64 index) {
      Product<T> p = batch.first.block(offsets[index], offsets[index + 1] - offsets[index], 0, n);
      p.b.data += index * batch.b_stride;
      return p;
    });
  };
  if (!frozen || count == 0 || k == 0 || n < native::kWidth<T>) return multiply_all();
  const auto packed = batch.pack_once(host, *frozen);
  multiply_all();
}

template <class T>
void segment_outer_sum(lb_host* host, View<T, 3> out, View<const T, 2> left, View<const T, 2> right,
                       const i64* offsets) {
  const i64 m = out.size[1], n = out.size[2];
  if (m == 0 || n == 0) return;
  multiply_side_by_side<T>(host, out.size[0], gemm::workspace_size<T>(n, left.size[0]), [&](i64 index) {
    const i64 first = offsets[index];
    return Product<T>{m, n, offsets[index + 1] - first, out.data + index * m * n, n,
                      last_matrix(left).from(first, 0).transposed(), last_matrix(right).from(first, 0)};
  });
}

#define LB_INSTANTIATE(T)                                                                            \
  template void segment_matmul(lb_host*, View<T, 2>, View<const T, 2>, View<const T, 3>, const i64*, \
                               WeightCache*);                                                        \
  template void segment_outer_sum(lb_host*, View<T, 3>, View<const T, 2>, View<const T, 2>, const i64*);
LB_FOR_FLOATS(LB_INSTANTIATE)

}  // namespace lb
