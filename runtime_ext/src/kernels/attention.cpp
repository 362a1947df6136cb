#include "latebind/kernels/attention/attention.h"

#include "latebind/kernels/attention/attention_blocks.h"

namespace lb {
namespace {

using namespace attention;

template <class T>
struct Forward {
  Segment segment;
  Rows<T> out, logsumexp;
  Rows<const T> q, k, v;
  f64 scale;
  Workspace<T> space;
  Matrix<T> bias = {};  // [queries, keys]

  // Puts a block of the bias where its scores will be. Returns how many keys remain without the hidden last ones.
  i64 start_from_bias(const QueryBlock& block, i64 first, i64 keys) const {
    const Matrix<T> part = bias.from(block.begin, first);
    const i64 rows = part.row_stride ? block.count : 1;
    i64 seen = 0;
    for (i64 row = rows - 1; row >= 0 && seen < keys; --row) {
      i64 end = keys;
      while (end > seen && *part.from(row, end - 1).data == kLowest<T>) --end;
      seen = end;
    }
    for (i64 key = 0; key < seen; ++key) {
      const Vec<T> filler = rows == 1 ? *part.from(0, key).data : 0;
      for (i64 i = rows == 1 ? 0 : block.lanes - kLanes; i < block.lanes; i += kLanes)
        store(space.scores + key * block.lanes + i, filler, kAll);
    }
    if (rows > 1) copy_matrix(space.scores, block.lanes, part.transposed(), seen, rows);
    return seen;
  }

  void attend(const QueryBlock& block) const {
    using V = Vec<T>;
    const i64 lanes = block.lanes, keys_seen = segment.keys_for(block.begin + block.count);
    // A bias may be the lowest finite number, which base 2 would make infinite. So scores with one stay in base e.
    const T to_base_two = bias.data ? T(detail::kLog2E) : 1;
    block.transpose(space.queries, q, T(bias.data ? scale : scale * detail::kLog2E));
    T peaks[kQueryBlock], sums[kQueryBlock], factors[kQueryBlock];
    bool started = false;
    for (i64 first = 0; first < keys_seen; first += kKeyBlock) {
      i64 keys = lesser(kKeyBlock, keys_seen - first);
      if (bias.data && !(keys = start_from_bias(block, first, keys))) continue;
      block.multiply(space.scores, k, first, keys, space.queries, bias.data != nullptr);
      if (segment.causal) block.hide_future(space.scores, first, keys, kLowest<T>);
      for (i64 i = 0; i < lanes; i += kLanes) {
        T* column = space.scores + i;
        const V earlier = started ? load(peaks + i, kAll) : kLowest<T>;
        V peak = earlier, sum = 0;
        for (i64 key = 0; key < keys; ++key) peak = detail::above(load(column + key * lanes, kAll), peak);
        const V shift = select(peak == kLowest<T>, V(0), peak);
        for (i64 key = 0; key < keys; ++key) {
          const V weight = weight_of((load(column + key * lanes, kAll) - shift) * to_base_two);
          store(column + key * lanes, weight, kAll);
          sum += weight;
        }
        if (started) {
          const V factor = weight_of((earlier - shift) * to_base_two);
          store(factors + i, factor, kAll);
          sum = mul_add(load(sums + i, kAll), factor, sum);
        }
        store(peaks + i, peak, kAll), store(sums + i, sum, kAll);
      }
      for (i64 i = 0; started && i < block.count; ++i) scale_row(out[block.begin + i], out.width, factors[i]);
      const gemm::Product<T> mix{block.count, out.width, keys, out[block.begin], out.stride,
                                 {space.scores, 1, lanes}, v.from(first)};
      gemm::multiply(mix.accumulating(started), space.panels);
      started = true;
    }
    if (!started) {
      out.clear(block.begin, block.begin + block.count);
      if (logsumexp.data) logsumexp.clear(block.begin, block.begin + block.count);
      return;
    }

    for (i64 i = 0; i < lanes; i += kLanes) {
      const V sum = load(sums + i, kAll);
      const Mask empty = sum == T(0);  // every score was -inf, for which eager gives 0
      store(factors + i, select(empty, V(0), T(1) / sum), kAll);
      store(sums + i, select(empty, V(0), (load(peaks + i, kAll) + log2(sum)) * T(detail::kLn2)), kAll);
    }
    for (i64 i = 0; i < block.count; ++i) {
      scale_row(out[block.begin + i], out.width, factors[i]);
      if (logsumexp.data) *logsumexp[block.begin + i] = sums[i];
    }
  }
};

template <class T>
View<T, 3> of_batch(View<T, 4> x, i64 n) {
  return {x.data + n * x.stride[0], {x.size[1], x.size[2], x.size[3]}, {x.stride[1], x.stride[2], x.stride[3]}};
}

}  // namespace

template <class T>
void segment_attention(lb_host* host, View<T, 3> out, View<T, 2> logsumexp, View<const T, 3> q,
                       View<const T, 3> k, View<const T, 3> v, const i64* q_offsets, const i64* kv_offsets,
                       i64 segments, f64 scale, bool causal) {
  clear_outside(out, q_offsets, segments);
  clear_outside(as_rows(logsumexp), q_offsets, segments);
  const Segments all{q_offsets, kv_offsets, segments, q.size[1], causal};
  const i64 width = greater(q.size[2], v.size[2]);
  const auto cost = [](const Segment& segment) { return segment.cost_by_queries(); };
  const int threads = threads_for(host, all.total(cost) * (2 + width / 4.));
  all.share<T>(host, threads, width, cost, [&](Segment segment, i64 head, Workspace<T> space, Share& share) {
    const i64 row = segment.first_query, key = segment.first_key;
    const Forward<T> forward{segment, {out, row, head}, {as_rows(logsumexp), row, head}, {q, row, head},
                             {k, key, head}, {v, key, head}, scale, space};
    for (i64 begin = 0; begin < segment.queries; begin += kQueryBlock)
      if (share.takes(segment.cost_of_queries(begin))) forward.attend({segment, begin});
  });
}

template <class T>
void dense_attention(lb_host* host, View<T, 4> out, View<const T, 4> q, View<const T, 4> k, View<const T, 4> v,
                     View<const T, 4> bias, f64 scale, bool causal) {
  const i64 heads = q.size[2], blocks = ceil_div(q.size[1], kQueryBlock), tasks = q.size[0] * heads * blocks;
  if (tasks == 0 || v.size[3] == 0) return;
  for (int dim = 0; dim < 4; ++dim) bias.stride[dim] *= bias.size[dim] != 1;
  const Segment all{0, q.size[1], 0, k.size[1], causal};
  const i64 width = greater(q.size[3], v.size[3]), group = heads / k.size[2];
  const int threads = threads_for(host, double(q.size[0]) * heads * all.cost_by_queries() * (2 + width / 4.));
  const Workspaces<T> spaces(host, threads, Workspace<T>::size(width));
  share_tasks(host, threads, tasks, [&](i64 task, int thread) {
    const i64 n = task / blocks / heads, head = task / blocks % heads;
    const T* own_bias = bias.data ? bias.data + n * bias.stride[0] + head * bias.stride[1] : nullptr;
    const Forward<T> forward{all, {of_batch(out, n), 0, head}, {{}, 0, 0}, {of_batch(q, n), 0, head},
                             {of_batch(k, n), 0, head / group}, {of_batch(v, n), 0, head / group}, scale,
                             {spaces[thread], width}, {own_bias, bias.stride[2], bias.stride[3]}};
    forward.attend({all, task % blocks * kQueryBlock});
  });
}

#define LB_INSTANTIATE(T)                                                                                   \
  template void segment_attention(lb_host*, View<T, 3>, View<T, 2>, View<const T, 3>, View<const T, 3>,     \
                                  View<const T, 3>, const i64*, const i64*, i64, f64, bool);                \
  template void dense_attention(lb_host*, View<T, 4>, View<const T, 4>, View<const T, 4>, View<const T, 4>, \
                                View<const T, 4>, f64, bool);
LB_FOR_FLOATS(LB_INSTANTIATE)

}  // namespace lb
