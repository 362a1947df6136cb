#include "latebind/kernels/attention/attention.h"

#include "latebind/kernels/attention/attention_blocks.h"

namespace lb {
namespace {

using namespace attention;

// Some rows of one sequence, and where each lies in it.
struct Places {
  i64 begin = 0, count = 0;
  const i64* listed = nullptr;  // null for the whole sequence
  i64 origin = 0;

  static Places of(const i64* rows, i64 total, i64 sequence, i64 length) {
    if (!rows) return {0, length};
    const auto count_before = [&](i64 place) {
      i64 low = 0;
      for (i64 high = total; low < high;) {
        const i64 middle = (low + high) / 2;
        rows[middle] < place ? low = middle + 1 : high = middle;
      }
      return low;
    };
    const i64 origin = sequence * length, begin = count_before(origin);
    return {begin, count_before(origin + length) - begin, rows + begin, origin};
  }

  i64 operator[](i64 row) const { return listed ? listed[row] - origin : row; }
  i64 first() const { return count ? (*this)[0] : 0; }
  bool has_gaps() const { return count && (*this)[count - 1] - first() >= count; }
};

// For rows whose bias is not a block of the whole, or whose causal mask is not on their own diagonal.
struct Scattered {
  Places queries, keys;
  bool causal;
};

template <class T>
struct Forward {
  Segment segment;
  Rows<T> out, logsumexp;
  Rows<const T> q, k, v;
  f64 scale;
  Workspace<T> space;
  Matrix<T> bias = {};  // [queries, keys]
  const Scattered* scattered = nullptr;

  // As `start_from_bias`, an element at a time.
  i64 gather_bias(const QueryBlock& block, i64 first, i64 keys) const {
    i64 places[kQueryBlock], seen = 0;
    for (i64 i = 0; i < block.count; ++i) places[i] = scattered->queries[block.begin + i];
    for (i64 key = 0; key < keys; ++key) {
      const i64 place = scattered->keys[first + key];
      if (scattered->causal && place > places[block.count - 1]) break;
      T* const row = space.scores + key * block.lanes;
      const Vec<T> filler = bias.data && !bias.row_stride ? *bias.from(0, place).data : 0;
      for (i64 i = 0; i < block.lanes; i += kLanes) store(row + i, filler, kAll);
      for (i64 i = 0; bias.data && bias.row_stride && i < block.count; ++i) row[i] = *bias.from(places[i], place).data;
      for (i64 i = 0; scattered->causal && places[i] < place; ++i) row[i] = kLowest<T>;
      seen = key + 1;
    }
    return seen;
  }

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
    const bool has_bias = bias.data || scattered;
    const T to_base_two = has_bias ? T(detail::kLog2E) : 1;
    block.transpose(space.queries, q, T(has_bias ? scale : scale * detail::kLog2E));
    T peaks[kQueryBlock], sums[kQueryBlock], factors[kQueryBlock];
    bool started = false;
    for (i64 first = 0; first < keys_seen; first += kKeyBlock) {
      i64 keys = lesser(kKeyBlock, keys_seen - first);
      if (has_bias) keys = scattered ? gather_bias(block, first, keys) : start_from_bias(block, first, keys);
      if (!keys) continue;
      block.multiply(space.scores, k, first, keys, space.queries, has_bias);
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
void selected_attention(lb_host* host, View<T, 4> out, View<const T, 4> q, View<const T, 4> k,
                        View<const T, 4> v, View<const T, 4> bias, const i64* query_rows, const i64* key_rows,
                        i64 batch, i64 queries, i64 keys, f64 scale, bool causal) {
  const i64 heads = q.size[2];
  if (batch * heads * q.size[1] == 0 || v.size[3] == 0) return;
  for (int dim = 0; dim < 4; ++dim) bias.stride[dim] *= bias.size[dim] != 1;
  const auto rows_of = [&](i64 n) {
    return Scattered{Places::of(query_rows, q.size[1], n, queries), Places::of(key_rows, k.size[1], n, keys), causal};
  };
  i64 blocks = 0;
  double cost = 0;
  for (i64 n = 0; n < batch; ++n) {
    const Scattered rows = rows_of(n);
    blocks = greater(blocks, ceil_div(rows.queries.count, kQueryBlock));
    cost += Segment{0, rows.queries.count, 0, rows.keys.count, causal}.cost_by_queries();
  }
  const i64 width = greater(q.size[3], v.size[3]), group = heads / k.size[2];
  const int threads = threads_for(host, heads * cost * (2 + width / 4.));
  const Workspaces<T> spaces(host, threads, Workspace<T>::size(width));
  share_tasks(host, threads, batch * heads * blocks, [&](i64 task, int thread) {
    const i64 n = task / blocks / heads, head = task / blocks % heads, begin = task % blocks * kQueryBlock;
    const Scattered rows = rows_of(n);
    if (begin >= rows.queries.count) return;
    Matrix<T> own_bias{bias.data, bias.stride[2], bias.stride[3]};
    if (bias.data) own_bias.data += n * bias.stride[0] + head * bias.stride[1];
    const bool has_gaps = rows.queries.has_gaps() || rows.keys.has_gaps();
    const bool is_scattered = (has_gaps && (bias.data || causal)) || (causal && rows.queries.first() != rows.keys.first());
    if (bias.data && !is_scattered) own_bias = own_bias.from(rows.queries.first(), rows.keys.first());
    const Segment segment{0, rows.queries.count, 0, rows.keys.count, causal && !is_scattered};
    const i64 of_queries = query_rows ? 0 : n, of_keys = key_rows ? 0 : n;
    const Forward<T> forward{segment,
                             {of_batch(out, of_queries), rows.queries.begin, head},
                             {{}, 0, 0},
                             {of_batch(q, of_queries), rows.queries.begin, head},
                             {of_batch(k, of_keys), rows.keys.begin, head / group},
                             {of_batch(v, of_keys), rows.keys.begin, head / group},
                             scale,
                             {spaces[thread], width},
                             own_bias,
                             is_scattered ? &rows : nullptr};
    forward.attend({segment, begin});
  });
}

template <class T>
void dense_attention(lb_host* host, View<T, 4> out, View<const T, 4> q, View<const T, 4> k, View<const T, 4> v,
                     View<const T, 4> bias, f64 scale, bool causal) {
  selected_attention(host, out, q, k, v, bias, nullptr, nullptr, q.size[0], q.size[1], k.size[1], scale, causal);
}

#define LB_INSTANTIATE(T)                                                                                   \
  template void segment_attention(lb_host*, View<T, 3>, View<T, 2>, View<const T, 3>, View<const T, 3>,     \
                                  View<const T, 3>, const i64*, const i64*, i64, f64, bool);                \
  template void selected_attention(lb_host*, View<T, 4>, View<const T, 4>, View<const T, 4>,                \
                                   View<const T, 4>, View<const T, 4>, const i64*, const i64*, i64, i64, i64, \
                                   f64, bool);                                                              \
  template void dense_attention(lb_host*, View<T, 4>, View<const T, 4>, View<const T, 4>, View<const T, 4>, \
                                View<const T, 4>, f64, bool);
LB_FOR_FLOATS(LB_INSTANTIATE)

}  // namespace lb
