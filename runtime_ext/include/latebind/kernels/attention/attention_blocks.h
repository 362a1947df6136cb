// What attention and its gradient share: blocks of scores, and how segments go to threads.
//
// Scores are held as [keys, queries], a block at a time. The softmax of each query then runs down one lane,
// with no sums across lanes, and only the queries have to be transposed. Exponents are to base 2.
#pragma once

#include "latebind/kernels/products/gemm.h"
#include "latebind/program/tasks.h"
#include "latebind/simd/math.h"

namespace lb::attention {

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
  i64 stride, width, step;

  Rows(View<T, 3> x, i64 row, i64 head)
      : data(x.data + row * x.stride[0] + head * x.stride[1]), stride(x.stride[0]), width(x.size[2]),
        step(width == 1 ? 1 : x.stride[2]) {}

  T* operator[](i64 row) const { return data + row * stride; }
  auto from(i64 row) const { return Matrix<Choose<sizeof(T) == 4, f32, f64>>{(*this)[row], stride, step}; }

  void clear(i64 begin, i64 end) const {
    for (i64 row = begin; row < end; ++row) memset((*this)[row], 0, width * sizeof(T));
  }
};

template <class T>
View<T, 3> as_rows(View<T, 2> x) {
  return {x.data, {x.size[0], x.size[1], 1}, {x.stride[0], x.stride[1], 1}};
}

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

// One of equal parts of a list's cost. It takes the tasks whose middle falls inside it.
class Share {
 public:
  Share(i64 total, i64 part, i64 parts)
      : begin_(ceil_div(total, parts) * part), end_(begin_ + ceil_div(total, parts)) {}

  bool takes(i64 cost) {
    const i64 middle = passed_ + cost / 2;
    passed_ += cost;
    return begin_ <= middle && middle < end_;
  }

  bool is_full() const { return passed_ >= end_; }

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

struct Segments {
  const i64 *q_offsets, *kv_offsets;
  i64 count, heads;
  bool causal;

  Segment operator[](i64 s) const {
    return {q_offsets[s], q_offsets[s + 1] - q_offsets[s], kv_offsets[s], kv_offsets[s + 1] - kv_offsets[s],
            causal};
  }

  // cost(segment) is that of one head.
  template <class Cost>
  i64 total(const Cost& cost) const {
    i64 sum = 0;
    for (i64 s = 0; s < count; ++s) sum += heads * cost((*this)[s]);
    return sum;
  }

  // Calls visit(segment, head, workspace, share), which offers the share each of that head's tasks in turn.
  template <class T, class Cost, class Visit>
  void share(lb_host* host, int threads, i64 width, const Cost& cost, const Visit& visit) const {
    const i64 whole = total(cost), parts = threads > 1 ? 8 * threads : 1;
    const Workspaces<T> spaces(host, threads, Workspace<T>::size(width));
    share_tasks(host, threads, parts, [&](i64 part, int thread) {
      Share share(whole, part, parts);
      for (i64 s = 0; s < count && !share.is_full(); ++s) {
        const Segment segment = (*this)[s];
        if (share.skips(heads * cost(segment))) continue;
        for (i64 head = 0; head < heads; ++head) visit(segment, head, {spaces[thread], width}, share);
      }
    });
  }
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
  void multiply(T* to, Rows<const T> rows, i64 first_key, i64 keys, const T* transposed,
                bool add = false) const {
    const gemm::Product<T> scores{keys, lanes, rows.width, to, lanes, rows.from(first_key), {transposed, lanes, 1}};
    gemm::multiply_in_place(scores.accumulating(add));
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

}  // namespace lb::attention
