// Scores are held as [keys, queries], a block at a time. The softmax of each query then runs down one lane,
// with no sums across lanes, and only the queries have to be transposed. Exponents are to base 2.
#include "latebind/attention.h"

#include "latebind/gemm.h"
#include "latebind/math.h"

namespace lb {
namespace {

constexpr i64 kQueryBlock = 64, kKeyBlock = 128;
constexpr AllLanes kAll;

template <class T>
constexpr T kLowest = -__builtin_inf();

// 2^x for x that is at most about 0. Tiny results become 0, since subnormal factors slow a product down.
template <class T>
LB_INLINE Vec<T> weight_of(Vec<T> x) {
  if constexpr (kSame<T, f64>) {
    return exp2(x);
  } else {
    Vec<i32> n;
    const Vec<f32> fraction = detail::reduced_exp2(detail::above(Vec<f32>(-127), x), n);
    return select(x < -125.f, Vec<f32>(0), fraction * detail::power_of_two(n));
  }
}

// The rows of one head, from a segment's first.
template <class T>
struct Rows {
  T* data;
  i64 stride, width;

  Rows(View<T, 3> x, i64 row, i64 head)
      : data(x.data + row * x.stride[0] + head * x.stride[1]), stride(x.stride[0]), width(x.size[2]) {}

  T* operator[](i64 row) const { return data + row * stride; }
  auto from(i64 row) const { return Matrix<Choose<sizeof(T) == 4, f32, f64>>{(*this)[row], stride, 1}; }

  void clear(i64 begin, i64 end) const {
    for (i64 row = begin; row < end; ++row) memset((*this)[row], 0, width * sizeof(T));
  }
};

template <class T>
void clear_outside(View<T, 3> x, const i64* offsets, i64 segments) {
  for (i64 head = 0; head < x.size[1]; ++head) {
    const Rows<T> rows(x, 0, head);
    rows.clear(0, segments ? offsets[0] : x.size[0]);
    if (segments) rows.clear(offsets[segments], x.size[0]);
  }
}

template <class T>
LB_INLINE void scale_row(T* row, i64 width, T factor) {
  i64 i = 0;
  for (; i + kLanes <= width; i += kLanes) store(row + i, load(row + i, kAll) * factor, kAll);
  for (; i < width; ++i) row[i] *= factor;
}

struct Segment {
  i64 first_query, queries, first_key, keys;
  bool causal;

  // The keys that the queries before `end` see.
  i64 keys_for(i64 end) const { return causal ? lesser(keys, end) : keys; }

  // Costs count scores, and a few more for what each row and block costs besides.
  i64 cost_of_queries(i64 begin) const {
    const i64 end = lesser(queries, begin + kQueryBlock);
    return (end - begin + 4) * (keys_for(end) + 8);
  }
  i64 cost_of_keys(i64 begin) const {
    return (lesser(kKeyBlock, keys - begin) + 8) * (greater(0, queries - (causal ? begin : 0)) + 4);
  }
  i64 cost_by_queries() const {
    i64 cost = 0;
    for (i64 begin = 0; begin < queries; begin += kQueryBlock) cost += cost_of_queries(begin);
    return cost;
  }
  i64 cost_by_keys() const {
    i64 cost = 0;
    for (i64 begin = 0; begin < keys; begin += kKeyBlock) cost += cost_of_keys(begin);
    return cost;
  }
};

struct Segments {
  const i64 *q_offsets, *kv_offsets;
  bool causal;

  Segment operator[](i64 s) const {
    return {q_offsets[s], q_offsets[s + 1] - q_offsets[s], kv_offsets[s], kv_offsets[s + 1] - kv_offsets[s],
            causal};
  }
};

// Every thread walks the same list of tasks, and takes those whose middle falls in its share of the cost.
class Share {
 public:
  Share(i64 total, int thread, int threads)
      : begin_(ceil_div(total, threads) * thread), end_(begin_ + ceil_div(total, threads)) {}

  bool takes(i64 cost) {
    const i64 middle = passed_ + cost / 2;
    passed_ += cost;
    return begin_ <= middle && middle < end_;
  }

  // Passes over tasks of this total cost if none of them can be ours.
  bool skips(i64 cost) {
    if (passed_ + cost > begin_ && passed_ < end_) return false;
    passed_ += cost;
    return true;
  }

 private:
  i64 begin_, end_, passed_ = 0;
};

// A thread's buffers, carved from one block.
template <class T>
struct Workspace {
  T *scores, *score_gradients, *queries, *out_gradients, *panels;

  static i64 size(i64 width) {
    return 2 * kQueryBlock * (kKeyBlock + width) + gemm::workspace_size<T>(width, kKeyBlock);
  }
  Workspace(T* block, i64 width)
      : scores(block), score_gradients(scores + kQueryBlock * kKeyBlock),
        queries(score_gradients + kQueryBlock * kKeyBlock), out_gradients(queries + kQueryBlock * width),
        panels(out_gradients + kQueryBlock * width) {}
};

// Queries [begin, begin + count) of a segment, which fill `lanes` columns of the buffers.
struct QueryBlock {
  i64 begin, count, lanes;

  QueryBlock(const Segment& segment, i64 first)
      : begin(first), count(lesser(kQueryBlock, segment.queries - first)),
        lanes(ceil_div(count, kLanes) * kLanes) {}

  template <class T>
  void transpose(T* to, Rows<const T> rows, T factor) const {
    for (i64 i = 1; i <= rows.width; ++i) store(to + i * lanes - kLanes, T(0), kAll);
    copy_matrix(to, lanes, rows.from(begin).transposed(), rows.width, count);
    if (factor != 1) scale_row(to, rows.width * lanes, factor);
  }

  // to[key, query] for `keys` rows from `first_key`, and queries that have been transposed.
  template <class T>
  void multiply(T* to, Rows<const T> rows, i64 first_key, i64 keys, const T* transposed) const {
    gemm::multiply_in_place<T>(
        {keys, lanes, rows.width, to, lanes, rows.from(first_key), {transposed, lanes, 1}});
  }

  // Sets to[key, query] where the key comes after the query.
  template <class T>
  void hide_future(T* to, i64 first_key, i64 keys, T value) const {
    for (i64 key = greater(first_key, begin + 1); key < first_key + keys; ++key) {
      T* row = to + (key - first_key) * lanes;
      for (i64 i = 0; i < lesser(lanes, key - begin); i += kLanes)
        store(row + i, select(first_lanes(key - begin - i), Vec<T>(value), load(row + i, kAll)), kAll);
    }
  }
};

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

template <class T>
View<T, 3> as_rows(View<T, 2> x) {
  return {x.data, {x.size[0], x.size[1], 1}, {x.stride[0], x.stride[1], 1}};
}

}  // namespace

template <class T>
void segment_attention(lb_host* host, View<T, 3> out, View<T, 2> logsumexp, View<const T, 3> q,
                       View<const T, 3> k, View<const T, 3> v, const i64* q_offsets, const i64* kv_offsets,
                       i64 segments, f64 scale, bool causal) {
  clear_outside(out, q_offsets, segments);
  clear_outside(as_rows(logsumexp), q_offsets, segments);
  const Segments all{q_offsets, kv_offsets, causal};
  const i64 heads = q.size[1], width = greater(q.size[2], v.size[2]);
  i64 total = 0;
  for (i64 s = 0; s < segments; ++s) total += heads * all[s].cost_by_queries();
  const int threads = threads_for(host, total * (2 + width / 4.));
  const Scratch<T> scratch(host, threads * Workspace<T>::size(width));

  on_threads(host, threads, [&](int thread) {
    const Workspace<T> space(scratch + thread * Workspace<T>::size(width), width);
    Share share(total, thread, threads);
    for (i64 s = 0; s < segments; ++s) {
      const Segment segment = all[s];
      if (share.skips(heads * segment.cost_by_queries())) continue;
      for (i64 head = 0, row = segment.first_query, key = segment.first_key; head < heads; ++head) {
        const Forward<T> forward{segment, {out, row, head}, {as_rows(logsumexp), row, head}, {q, row, head},
                                 {k, key, head}, {v, key, head}, scale, space};
        for (i64 begin = 0; begin < segment.queries; begin += kQueryBlock)
          if (share.takes(segment.cost_of_queries(begin))) forward.attend({segment, begin});
      }
    }
  });
}

template <class T>
void segment_attention_backward(lb_host* host, View<T, 3> grad_q, View<T, 3> grad_k, View<T, 3> grad_v,
                                View<const T, 3> grad_out, View<const T, 3> q, View<const T, 3> k,
                                View<const T, 3> v, View<const T, 3> out, View<const T, 2> logsumexp,
                                const i64* q_offsets, const i64* kv_offsets, i64 segments, f64 scale,
                                bool causal) {
  clear_outside(grad_q, q_offsets, segments);
  clear_outside(grad_k, kv_offsets, segments);
  clear_outside(grad_v, kv_offsets, segments);
  const Segments all{q_offsets, kv_offsets, causal};
  const i64 heads = q.size[1], width = greater(q.size[2], v.size[2]);

  // A head of a segment is one task of five products. One that exceeds a thread's share is cut into blocks
  // of queries (three products) and blocks of keys (four), so that no two threads add to the same row.
  const auto whole_cost = [](const Segment& segment) { return 5 * segment.cost_by_queries() + segment.keys; };
  i64 undivided = 0, total = 0;
  for (i64 s = 0; s < segments; ++s) undivided += heads * whole_cost(all[s]);
  const int threads = threads_for(host, undivided * (1 + width / 8.));
  const auto is_cut = [&](const Segment& segment) { return whole_cost(segment) > undivided / threads; };
  const auto cost = [&](const Segment& segment) {
    return is_cut(segment) ? 3 * segment.cost_by_queries() + 4 * segment.cost_by_keys() : whole_cost(segment);
  };
  for (i64 s = 0; s < segments; ++s) total += heads * cost(all[s]);
  const Scratch<T> scratch(host, threads * Workspace<T>::size(width));

  on_threads(host, threads, [&](int thread) {
    const Workspace<T> space(scratch + thread * Workspace<T>::size(width), width);
    Share share(total, thread, threads);
    for (i64 s = 0; s < segments; ++s) {
      const Segment segment = all[s];
      if (share.skips(heads * cost(segment))) continue;
      for (i64 head = 0, row = segment.first_query, key = segment.first_key; head < heads; ++head) {
        const Backward<T> backward{segment, {grad_q, row, head}, {grad_k, key, head}, {grad_v, key, head},
                                   {grad_out, row, head}, {q, row, head}, {k, key, head}, {v, key, head},
                                   {out, row, head}, {as_rows(logsumexp), row, head}, scale, space};
        if (!is_cut(segment)) {
          if (share.takes(whole_cost(segment))) backward.key_gradients(0, segment.keys, true);
          continue;
        }
        for (i64 begin = 0; begin < segment.queries; begin += kQueryBlock)
          if (share.takes(3 * segment.cost_of_queries(begin))) backward.query_gradients({segment, begin});
        for (i64 begin = 0; begin < segment.keys; begin += kKeyBlock)
          if (share.takes(4 * segment.cost_of_keys(begin)))
            backward.key_gradients(begin, lesser(segment.keys, begin + kKeyBlock), false);
      }
    }
  });
}

#define LB_INSTANTIATE(T)                                                                                  \
  template void segment_attention(lb_host*, View<T, 3>, View<T, 2>, View<const T, 3>, View<const T, 3>,    \
                                  View<const T, 3>, const i64*, const i64*, i64, f64, bool);               \
  template void segment_attention_backward(lb_host*, View<T, 3>, View<T, 3>, View<T, 3>, View<const T, 3>, \
                                           View<const T, 3>, View<const T, 3>, View<const T, 3>,           \
                                           View<const T, 3>, View<const T, 2>, const i64*, const i64*,     \
                                           i64, f64, bool);
LB_FOR_FLOATS(LB_INSTANTIATE)

}  // namespace lb
