// AVX-512's bfloat16 instruction multiplies two neighbouring terms in each lane. So a pair of them is moved
// about as one f32, and the product is cut and packed like any other. Other processors widen the operands.
#include "latebind/kernels/products/bfloat16_matmul.h"

#include "latebind/kernels/products/matmul.h"
#include "latebind/kernels/products/product_blocks.h"
#include "latebind/program/tasks.h"
#include "latebind/simd/tile.h"

namespace lb {
namespace {

using Halves = View<const bf16, 3>;

// An operand as f32, in the order in which it lies.
class Widened {
 public:
  Widened(lb_host* host, Halves x)
      : matrices_(x.stride[0] ? x.size[0] : 1), memory_(host, matrices_ * x.size[1] * x.size[2]) {
    const int inner = x.stride[1] == 1 && x.size[1] > 1 ? 1 : 2, outer = 3 - inner;
    const i64 length = x.size[inner], runs = x.size[outer], step = x.stride[inner];
    view = {memory_, {x.size[0], x.size[1], x.size[2]}, {x.stride[0] ? runs * length : 0, length, length}};
    view.stride[inner] = 1;
    const int threads = threads_for(host, double(matrices_) * runs * length / 4);
    parallel_for(host, threads, matrices_ * runs, 1, [&](i64 begin, i64 end, int) {
      for (i64 run = begin; run < end; ++run) {
        const bf16* const from = x.data + run / runs * x.stride[0] + run % runs * x.stride[outer];
        f32* const to = memory_ + run * length;
        i64 at = 0;
        for (; step == 1 && at + kLanes <= length; at += kLanes) store(to + at, load(from + at, AllLanes{}), AllLanes{});
        for (; at < length; ++at) to[at] = load(from + at * step);
      }
    });
  }

  View<const f32, 3> view;

 private:
  i64 matrices_;
  Scratch<f32> memory_;
};

#if LB_AVX512
using gemm::kTileRows;
using gemm::kTileVectors;
constexpr i64 kPanelWidth = gemm::kPanelWidth<f32>, kPanelDepth = 256;

// An operand whose terms run along `dim`, as matrices of [the other dimension, pairs of terms].
class Pairs {
 public:
  Pairs(lb_host* host, Halves x, int dim)
      : rows_(x.size[3 - dim]),
        pairs_(ceil_div(x.size[dim], 2)),
        in_place_(x.stride[dim] == 1 && (x.size[dim] | x.stride[3 - dim] | x.stride[0]) % 2 == 0 &&
                  reinterpret_cast<uintptr_t>(x.data) % sizeof(f32) == 0),
        matrices_(x.stride[0] ? x.size[0] : 1),
        memory_(host, in_place_ ? 0 : matrices_ * rows_ * pairs_) {
    const i64 row_stride = x.stride[3 - dim], step = x.stride[dim];
    if (in_place_) {
      first = {reinterpret_cast<const f32*>(x.data), row_stride / 2, 1}, stride = x.stride[0] / 2;
      return;
    }
    first = {memory_, 1, rows_}, stride = x.stride[0] ? rows_ * pairs_ : 0;
    const int threads = threads_for(host, double(matrices_) * rows_ * pairs_ / 2);
    parallel_for(host, threads, matrices_ * pairs_, 1, [&](i64 begin, i64 end, int) {
      for (i64 pair = begin; pair < end; ++pair) {
        const i64 term = pair % pairs_ * 2;
        const bf16* const low = x.data + pair / pairs_ * x.stride[0] + term * step;
        interleave(memory_ + pair * rows_, low, term + 1 < x.size[dim] ? low + step : nullptr, row_stride);
      }
    });
  }

  Matrix<f32> first;
  i64 stride;

 private:
  void interleave(f32* to, const bf16* low, const bf16* high, i64 step) const {
    using Words = native::Register<uint32_t>;
    i64 at = 0;
    for (; step == 1 && high && at + kLanes <= rows_; at += kLanes) {
      const Words first = Words(load(low + at, AllLanes{}).parts[0]), second = Words(load(high + at, AllLanes{}).parts[0]);
      native::store(to + at, native::Register<f32>(first >> 16 | second));
    }
    for (; at < rows_; ++at) {
      const bf16 both[2] = {low[at * step], high ? high[at * step] : bf16{}};
      memcpy(to + at, both, sizeof both);
    }
  }

  i64 rows_, pairs_;
  bool in_place_;
  i64 matrices_;
  Scratch<f32> memory_;
};

// Rows rows of a product whose b is one packed panel.
template <int Rows>
void multiply_tile(const gemm::Product<f32>& p) {
  const f32 *a = p.a.data, *b = p.b.data;
  const i64 a_row = p.a.row_stride, a_step = p.a.column_stride;
  native::Register<f32> sums[Rows][kTileVectors] = {};
  for (i64 left = p.k; left > 0; --left, a += a_step, b += kPanelWidth) {
    native::Register<f32> across[kTileVectors];
    LB_UNROLL for (int v = 0; v < kTileVectors; ++v) across[v] = native::load(b + v * kLanes);
    LB_UNROLL for (int r = 0; r < Rows; ++r) {
      native::Register<f32> x;
      asm("vbroadcastss %1, %0" : "=v"(x) : "m"(a[r * a_row]));
      LB_UNROLL for (int v = 0; v < kTileVectors; ++v)
        asm("vdpbf16ps %2, %1, %0" : "+v"(sums[r][v]) : "v"(x), "v"(across[v]));
    }
  }
  LB_UNROLL for (int r = 0; r < Rows; ++r) {
    LB_UNROLL for (int v = 0; v < kTileVectors; ++v) {
      const int count = int(greater(0, lesser(kLanes, p.n - v * kLanes)));
      if (p.addend) sums[r][v] += native::load_first(p.addend + r * p.addend_stride + v * kLanes, count);
      native::store_first<f32>(p.out + r * p.out_stride + v * kLanes, sums[r][v], count);
    }
  }
}

void multiply_block(const gemm::Product<f32>& p, f32* panel) {
  static constexpr decltype(&multiply_tile<1>) kernels[kTileRows] = {
      multiply_tile<1>, multiply_tile<2>, multiply_tile<3>, multiply_tile<4>, multiply_tile<5>, multiply_tile<6>};
  const i64 depth = gemm::even_block(p.k, kPanelDepth, kLanes);
  for (i64 column = 0; column < p.n; column += kPanelWidth) {
    for (i64 i = 0; i < p.k; i += depth) {
      auto part = p.block(0, p.m, column, lesser(kPanelWidth, p.n - column)).terms(i, lesser(depth, p.k - i));
      copy_matrix(panel, kPanelWidth, part.b, part.k, part.n);
      part.b = gemm::as_packed<f32>(panel, part.k);
      for (i64 row = 0; row < p.m; row += kTileRows) {
        const i64 rows = lesser(kTileRows, p.m - row);
        kernels[rows - 1](part.block(row, rows, 0, part.n));
      }
    }
  }
}

void multiply_pairs(lb_host* host, View<f32, 3> out, Halves a, Halves b, const f32* bias,
                    const Epilogue& epilogue) {
  const Pairs left(host, a, 2), right(host, b, 1);
  const i64 m = out.size[1], n = out.size[2], k = ceil_div(a.size[2], 2);
  const gemm::Batch<f32> batch{
      {m, n, k, out.data, n, left.first, right.first.transposed(), bias, 0}, out.size[0], left.stride, right.stride};
  const int threads = batch.threads(host);
  const auto blocks = gemm::Blocks::of_panels<f32>(m, n, k, threads, gemm::kLeastRowsToPack);
  const Workspaces<f32> panels(host, threads, kPanelDepth * kPanelWidth);
  share_tasks(host, threads, batch.count * blocks.count, [&](i64 task, int thread) {
    const i64 index = task / blocks.count;
    const Block block = blocks[task % blocks.count];
    multiply_block(batch[index].block(block.row, block.rows, block.column, block.columns), panels[thread]);
    epilogue.apply(out.data, n, {index * m + block.row, block.rows, block.column, block.columns});
  });
}
#endif

}  // namespace

void bfloat16_matmul(lb_host* host, View<f32, 3> out, Halves a, Halves b, const f32* bias,
                     const Epilogue& epilogue) {
  if (out.size[0] * out.size[1] * out.size[2] == 0) return;
#if LB_AVX512
  if (a.size[2] > 0 && __builtin_cpu_supports("avx512bf16")) return multiply_pairs(host, out, a, b, bias, epilogue);
#endif
  const Widened left(host, a), right(host, b);
  matmul<f32>(host, out, left.view, right.view, bias, nullptr, epilogue);
}

}  // namespace lb
