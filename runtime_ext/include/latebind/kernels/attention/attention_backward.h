// The gradients of `segment_attention`, whose operands attention.h describes.
#pragma once

#include "latebind/program/core.h"

namespace lb {

template <class T>
void segment_attention_backward(lb_host* host, View<T, 3> grad_q, View<T, 3> grad_k, View<T, 3> grad_v,
                                View<const T, 3> grad_out, View<const T, 3> q, View<const T, 3> k,
                                View<const T, 3> v, View<const T, 3> out, View<const T, 2> logsumexp,
                                const i64* q_offsets, const i64* kv_offsets, i64 segments, f64 scale,
                                bool causal);

}  // namespace lb
