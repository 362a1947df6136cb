// Binary search in sorted rows.
#pragma once

#include "latebind/program/loops.h"

namespace lb {

namespace detail {
// Searches for several needles in step and without branches, so that their loads overlap.
template <int kNeedles, bool kRight, class T>
LB_INLINE void search_together(i64* out, const T* edges, i64 length, const T* needles, i64 stride) {
  Computed<T> needle[kNeedles];
  i64 low[kNeedles] = {}, left[kNeedles];
  LB_UNROLL for (int n = 0; n < kNeedles; ++n) needle[n] = load(needles + n * stride), left[n] = length;
  // The halving is ATen's, so that even unsorted edges give its answer. So does a NaN needle: it goes last.
  for (i64 most = length; most > 0; most /= 2) {
    LB_UNROLL for (int n = 0; n < kNeedles; ++n) {
      const i64 half = left[n] / 2;
      const auto edge = load(edges + lesser(low[n] + half, length - 1));
      const i64 is_after = (kRight ? !(edge > needle[n]) : !(edge >= needle[n])) & (left[n] > 0);
      low[n] += (half + 1) & -is_after;
      left[n] = (left[n] - is_after) / 2;
    }
  }
  LB_UNROLL for (int n = 0; n < kNeedles; ++n) out[n] = low[n];
}

template <bool kRight, class T>
void search_row(i64* out, const T* edges, i64 length, const T* needles, i64 stride, i64 count) {
  constexpr int kTogether = 4;
  i64 n = 0;
  for (; n + kTogether <= count; n += kTogether)
    search_together<kTogether, kRight>(out + n, edges, length, needles + n * stride, stride);
  for (; n < count; ++n) search_together<1, kRight>(out + n, edges, length, needles + n * stride, stride);
}
}  // namespace detail

// out[row, n] is where needles[row, n] belongs in contiguous edges[row]: after equal edges if `right`.
template <class T>
void search(lb_host* host, i64* out, View<const T, 2> edges, View<const T, 2> needles, bool right) {
  const i64 length = edges.size[1], width = needles.size[1], count = needles.size[0] * width;
  parallel_range(host, threads_for(host, 60.0 * count), count, 1, [=](i64 begin, i64 end, int) {
    for_rows(begin, end, width, [&](i64 row, i64 first, i64 last) {
      const T* some = needles.data + row * needles.stride[0] + first * needles.stride[1];
      const auto in_row = right ? detail::search_row<true, T> : detail::search_row<false, T>;
      in_row(out + row * width + first, edges.data + row * length, length, some, needles.stride[1], last - first);
    });
  });
}

}  // namespace lb
