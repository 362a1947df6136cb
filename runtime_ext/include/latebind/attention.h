// Scaled dot-product attention within segments of rows, for f32 and f64.
//
// Operands are [rows, heads, width] with a last stride of 1, and logsumexp is [rows, heads]. Segment s joins
// the queries [q_offsets[s], q_offsets[s + 1]) to the keys [kv_offsets[s], kv_offsets[s + 1]); the caller
// has validated the offsets. Rows outside every segment, and queries without keys, get 0. With `causal`,
// a segment's query i sees its keys 0 to i.
#pragma once

#include "latebind/core.h"

namespace lb {

template <class T>
void segment_attention(lb_host* host, View<T, 3> out, View<T, 2> logsumexp, View<const T, 3> q,
                       View<const T, 3> k, View<const T, 3> v, const i64* q_offsets, const i64* kv_offsets,
                       i64 segments, f64 scale, bool causal);

}  // namespace lb
