#include "latebind/kernels/attention/attention_backward.h"

#include "latebind/kernels/attention/attention_blocks.h"

namespace lb {
namespace {

using namespace attention;

template <class T>
struct Backward {
  Segment segment;
  Rows<T> grad_q, grad_k, grad_v;
  Rows<const T> grad_out, q, k, v, out, logsumexp;
  f64 scale;
  Workspace<T> space;

  // The gradients of the keys and values [first_key, end_key), and of all queries if asked.
  void key_gradients(i64 first_key, i64 end_key, bool of_queries) const {
    const bool cleared = segment.causal || segment.queries == 0;  // otherwise the first block writes them all
    if (cleared) grad_k.clear(first_key, end_key), grad_v.clear(first_key, end_key);
    for (i64 begin = 0; begin < segment.queries; begin += kQueryBlock)
      propagate({segment, begin}, first_key, end_key, of_queries, true, cleared || begin > 0);
  }

  void query_gradients(const QueryBlock& block) const {
    propagate(block, 0, segment.keys, true, false, false);
  }

 private:
  void propagate(const QueryBlock& block, i64 first_key, i64 end_key, bool to_queries, bool to_keys,
                 bool add_to_keys) const {
    using V = Vec<T>;
    const i64 begin = block.begin, count = block.count, lanes = block.lanes;
    end_key = lesser(end_key, segment.keys_for(begin + count));
    if (end_key <= first_key) {
      if (to_queries) grad_q.clear(begin, begin + count);
      return;
    }
    block.transpose(space.queries, q, T(scale * detail::kLog2E));
    block.transpose(space.out_gradients, grad_out, T(1));
    T shifts[kQueryBlock] = {}, means[kQueryBlock] = {};  // a mean is of a query's weights' gradients
    for (i64 i = 0; i < count; ++i) {
      shifts[i] = T(*logsumexp[begin + i] * detail::kLog2E);
      V sum = 0;
      for_lanes(0, out.width, [&](i64 j, auto active) LB_LAMBDA {
        sum = mul_add(load(out[begin + i] + j, active), load(grad_out[begin + i] + j, active), sum);
      });
      means[i] = reduce_sum(sum);
    }

    T *weights = space.scores, *gradients = space.score_gradients;
    for (i64 first = first_key; first < end_key; first += kKeyBlock) {
      const i64 keys = lesser(kKeyBlock, end_key - first);
      block.multiply(weights, k, first, keys, space.queries);
      block.multiply(gradients, v, first, keys, space.out_gradients);
      if (segment.causal) block.hide_future(weights, first, keys, kLowest<T>);
      for (i64 i = 0; i < lanes; i += kLanes) {
        const V shift = load(shifts + i, kAll), mean = load(means + i, kAll), factor = T(scale);
        for (i64 at = i; at < keys * lanes; at += lanes) {
          const V weight = weight_of(detail::below(V(0), load(weights + at, kAll) - shift));
          store(weights + at, weight, kAll);
          store(gradients + at, weight * factor * (load(gradients + at, kAll) - mean), kAll);
        }
      }
      const auto product = [&](Rows<T> to, i64 row, i64 rows, i64 terms, Matrix<T> a, Matrix<T> b, bool add) {
        gemm::multiply(gemm::Product<T>{rows, to.width, terms, to[row], to.stride, a, b}.accumulating(add),
                       space.panels);
      };
      if (to_queries) product(grad_q, begin, count, keys, {gradients, 1, lanes}, k.from(first), first > 0);
      if (to_keys) {
        product(grad_k, first, keys, count, {gradients, lanes, 1}, q.from(begin), add_to_keys);
        product(grad_v, first, keys, count, {weights, lanes, 1}, grad_out.from(begin), add_to_keys);
      }
    }
  }
};

}  // namespace

template <class T>
void segment_attention_backward(lb_host* host, View<T, 3> grad_q, View<T, 3> grad_k, View<T, 3> grad_v,
                                View<const T, 3> grad_out, View<const T, 3> q, View<const T, 3> k,
                                View<const T, 3> v, View<const T, 3> out, View<const T, 2> logsumexp,
                                const i64* q_offsets, const i64* kv_offsets, i64 segments, f64 scale,
                                bool causal) {
  clear_outside(grad_q, q_offsets, segments);
  clear_outside(grad_k, kv_offsets, segments);
  clear_outside(grad_v, kv_offsets, segments);
  const Segments all{q_offsets, kv_offsets, segments, q.size[1], causal};
  const i64 width = greater(q.size[2], v.size[2]);

  // A head of a segment is one task of five products. One that exceeds a thread's share is cut into blocks
  // of queries (three products) and blocks of keys (four), so that no two threads add to the same row.
  const auto whole_cost = [](const Segment& segment) { return 5 * segment.cost_by_queries() + segment.keys; };
  const i64 undivided = all.total(whole_cost);
  const int threads = threads_for(host, undivided * (1 + width / 8.));
  const auto is_cut = [&](const Segment& segment) { return whole_cost(segment) > undivided / threads; };
  const auto cost = [&](const Segment& segment) {
    return is_cut(segment) ? 3 * segment.cost_by_queries() + 4 * segment.cost_by_keys() : whole_cost(segment);
  };
  all.share<T>(host, threads, width, cost, [&](Segment segment, i64 head, Workspace<T> space, Share& share) {
    const i64 row = segment.first_query, key = segment.first_key;
    const Backward<T> backward{segment, {grad_q, row, head}, {grad_k, key, head}, {grad_v, key, head},
                               {grad_out, row, head}, {q, row, head}, {k, key, head}, {v, key, head},
                               {out, row, head}, {as_rows(logsumexp), row, head}, scale, space};
    if (!is_cut(segment)) {
      if (share.takes(whole_cost(segment))) backward.key_gradients(0, segment.keys, true);
      return;
    }
    for (i64 begin = 0; begin < segment.queries; begin += kQueryBlock)
      if (share.takes(3 * segment.cost_of_queries(begin))) backward.query_gradients({segment, begin});
    for (i64 begin = 0; begin < segment.keys; begin += kKeyBlock)
      if (share.takes(4 * segment.cost_of_keys(begin)))
        backward.key_gradients(begin, lesser(segment.keys, begin + kKeyBlock), false);
  });
}

#define LB_INSTANTIATE(T)                                                                                  \
  template void segment_attention_backward(lb_host*, View<T, 3>, View<T, 3>, View<T, 3>, View<const T, 3>, \
                                           View<const T, 3>, View<const T, 3>, View<const T, 3>,           \
                                           View<const T, 3>, View<const T, 2>, const i64*, const i64*,     \
                                           i64, f64, bool);
LB_FOR_FLOATS(LB_INSTANTIATE)

}  // namespace lb
