#include "latebind/attention.h"

#include "latebind/attention_blocks.h"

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

  void attend(const QueryBlock& block) const {
    using V = Vec<T>;
    const i64 lanes = block.lanes, keys_seen = segment.keys_for(block.begin + block.count);
    if (keys_seen == 0) {
      out.clear(block.begin, block.begin + block.count);
      return logsumexp.clear(block.begin, block.begin + block.count);
    }
    block.transpose(space.queries, q, T(scale * detail::kLog2E));
    T peaks[kQueryBlock], sums[kQueryBlock], factors[kQueryBlock];
    for (i64 first = 0; first < keys_seen; first += kKeyBlock) {
      const i64 keys = lesser(kKeyBlock, keys_seen - first);
      block.multiply(space.scores, k, first, keys, space.queries);
      if (segment.causal) block.hide_future(space.scores, first, keys, kLowest<T>);
      for (i64 i = 0; i < lanes; i += kLanes) {
        T* column = space.scores + i;
        const V earlier = first ? load(peaks + i, kAll) : kLowest<T>;
        V peak = earlier, sum = 0;
        for (i64 key = 0; key < keys; ++key) peak = detail::above(load(column + key * lanes, kAll), peak);
        const V shift = select(peak == kLowest<T>, V(0), peak);
        for (i64 key = 0; key < keys; ++key) {
          const V weight = weight_of(load(column + key * lanes, kAll) - shift);
          store(column + key * lanes, weight, kAll);
          sum += weight;
        }
        if (first) {
          const V factor = weight_of(earlier - shift);
          store(factors + i, factor, kAll);
          sum = mul_add(load(sums + i, kAll), factor, sum);
        }
        store(peaks + i, peak, kAll), store(sums + i, sum, kAll);
      }
      for (i64 i = 0; first && i < block.count; ++i) scale_row(out[block.begin + i], out.width, factors[i]);
      const gemm::Product<T> mix{block.count, out.width, keys, out[block.begin], out.stride,
                                 {space.scores, 1, lanes}, v.from(first)};
      gemm::multiply(mix.accumulating(first > 0), space.panels);
    }

    for (i64 i = 0; i < lanes; i += kLanes) {
      const V sum = load(sums + i, kAll);
      const Mask empty = sum == T(0);  // every score was -inf, for which eager gives 0
      store(factors + i, select(empty, V(0), T(1) / sum), kAll);
      store(sums + i, select(empty, V(0), (load(peaks + i, kAll) + log2(sum)) * T(detail::kLn2)), kAll);
    }
    for (i64 i = 0; i < block.count; ++i) {
      scale_row(out[block.begin + i], out.width, factors[i]);
      *logsumexp[block.begin + i] = sums[i];
    }
  }
};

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

#define LB_INSTANTIATE(T)                                                                               \
  template void segment_attention(lb_host*, View<T, 3>, View<T, 2>, View<const T, 3>, View<const T, 3>, \
                                  View<const T, 3>, const i64*, const i64*, i64, f64, bool);
LB_FOR_FLOATS(LB_INSTANTIATE)

}  // namespace lb
