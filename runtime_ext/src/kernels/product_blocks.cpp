#include "latebind/kernels/products/product_blocks.h"

#include "latebind/program/tasks.h"

namespace lb::gemm {

template <class T>
void multiply_in_threads(lb_host* host, const Batch<T>& batch, const Epilogue& epilogue) {
  const Product<T>& p = batch.first;
  const int threads = batch.threads(host);
  const int each = batch.count % threads == 0 || batch.count >= 4 * threads ? 1 : threads;
  const auto blocks = Blocks::of(p, each);
  const i64 workspace = p.needs_workspace() ? workspace_size<T>(blocks.columns, p.k) : 0;
  const Scratch<T> workspaces(host, threads * workspace);
  // Small products are handed out in runs.
  const i64 run = blocks.count > 1 ? 1 : ceil_div(batch.count, 16 * threads);
  const i64 total = batch.count * blocks.count;
  share_tasks(host, threads, ceil_div(total, run), [&](i64 task, int thread) {
    Block block = blocks[task * run % blocks.count];
    const i64 first = task * run / blocks.count, last = lesser(batch.count, first + run);
    for (i64 index = first; index < last; ++index) {
      multiply(batch[index].block(block.row, block.rows, block.column, block.columns),
                     workspaces + thread * workspace);
      epilogue.apply(p.out, p.n, {index * p.m + block.row, block.rows, block.column, block.columns});
    }
  });
}

#define LB_INSTANTIATE(T) template void multiply_in_threads(lb_host*, const Batch<T>&, const Epilogue&);
LB_FOR_FLOATS(LB_INSTANTIATE)

}  // namespace lb::gemm
