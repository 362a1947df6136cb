// How generated kernels share a loop among threads. A body captures by value, and each thread makes a local
// copy of it, which keeps the captures in registers.
#pragma once

#include "latebind/program/tasks.h"

namespace lb {

namespace detail {
constexpr int kPiecesPerThread = 4;

// Out of line, so that a kernel's body is compiled once.
__attribute__((noinline)) inline void run_pieces(lb_host* host, int threads,
                                                 void (*body)(const void*, int, int, int), const void* closure) {
  if (threads <= 1) return body(closure, 0, 1, 0);
  const int pieces = threads * kPiecesPerThread;
  share_tasks(host, threads, pieces, [&](i64 piece, int thread) { body(closure, int(piece), pieces, thread); });
}
}  // namespace detail

// Calls body(piece, pieces, thread) once for each piece of some number.
template <class Body>
LB_INLINE void in_pieces(lb_host* host, int threads, const Body& body) {
  detail::run_pieces(host, threads, [](const void* closure, int piece, int pieces, int thread) {
    (*static_cast<const Body*>(closure))(piece, pieces, thread);
  }, &body);
}

// Calls body(begin, end, thread) on pieces of [0, count) that start at multiples of `align`.
template <class Body>
LB_INLINE void parallel_range(lb_host* host, int threads, i64 count, i64 align, const Body& body) {
  const i64 units = ceil_div(count, align);
  in_pieces(host, int(lesser(threads, units)), [&](int piece, int pieces, int thread) LB_LAMBDA {
    const Body local = body;
    const i64 begin = units * piece / pieces * align, end = lesser(count, units * (piece + 1) / pieces * align);
    if (begin < end) local(begin, end, thread);
  });
}

// The same with one piece for each thread, for a body that costs much however short its range is.
template <class Body>
LB_INLINE void parallel_shares(lb_host* host, int threads, i64 count, const Body& body) {
  parallel_for(host, threads, count, 1, [&body](i64 begin, i64 end, int thread) LB_LAMBDA {
    const Body local = body;
    local(begin, end, thread);
  });
}

// Where share `part` of `parts` starts in the flat range of segments by columns, balanced by rows.
// A long segment on the border is split between its columns.
__attribute__((noinline)) inline i64 segment_share(const i64* offsets, i64 segments, i64 width, i64 part,
                                                   i64 parts) {
  constexpr i64 kLongSegment = 256, kColumnStep = 16;
  const auto weight_before = [&](i64 segment) { return offsets[segment] - offsets[0] + segment; };
  const i64 goal = weight_before(segments) * part / parts;
  i64 low = 0, high = segments;
  while (low < high) {
    const i64 middle = (low + high + 1) / 2;
    if (weight_before(middle) <= goal) low = middle;
    else high = middle - 1;
  }
  if (low == segments) return segments * width;
  const i64 length = weight_before(low + 1) - weight_before(low), inside = goal - weight_before(low);
  const i64 step = length >= kLongSegment ? lesser(kColumnStep, width) : width;
  return low * width + lesser((inside * width / length + step / 2) / step * step, width);
}

template <class Body>
LB_INLINE void parallel_segments(lb_host* host, int threads, const i64* offsets, i64 segments, i64 width,
                                 const Body& body) {
  in_pieces(host, threads, [&](int piece, int pieces, int thread) LB_LAMBDA {
    const Body local = body;
    const i64 begin = segment_share(offsets, segments, width, piece, pieces);
    const i64 end = segment_share(offsets, segments, width, piece + 1, pieces);
    if (begin < end) local(begin, end, thread);
  });
}

}  // namespace lb
