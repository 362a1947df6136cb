// Scaled dot-product attention that never stores its scores, for f32 and f64. A query that sees no key gets 0.
// With `causal`, query i sees the keys 0 to i.
#pragma once

#include "latebind/program/core.h"

namespace lb {

// Operands are [rows, heads, width] with a last stride of 1, and logsumexp is [rows, heads]. Segment s joins
// the queries [q_offsets[s], q_offsets[s + 1]) to the keys [kv_offsets[s], kv_offsets[s + 1]); the caller
// has validated the offsets. Rows outside every segment get 0.
template <class T>
void segment_attention(lb_host* host, View<T, 3> out, View<T, 2> logsumexp, View<const T, 3> q,
                       View<const T, 3> k, View<const T, 3> v, const i64* q_offsets, const i64* kv_offsets,
                       i64 segments, f64 scale, bool causal);

// Operands are [batch, rows, heads, width] with any strides, and `out` is contiguous. Consecutive heads of q
// may share one of k and v. `bias` has no data, or broadcasts to [batch, heads, queries, keys].
template <class T>
void dense_attention(lb_host* host, View<T, 4> out, View<const T, 4> q, View<const T, 4> k, View<const T, 4> v,
                     View<const T, 4> bias, f64 scale, bool causal);

// The same among some rows of a batch. `out` and q are [1, rows, heads, width], and `query_rows` has the place
// of each row in [batch, queries], ascending. So it is for k, v and `key_rows`, or else that is null and they
// have the whole batch.
template <class T>
void selected_attention(lb_host* host, View<T, 4> out, View<const T, 4> q, View<const T, 4> k,
                        View<const T, 4> v, View<const T, 4> bias, const i64* query_rows, const i64* key_rows,
                        i64 batch, i64 queries, i64 keys, f64 scale, bool causal);

}  // namespace lb
