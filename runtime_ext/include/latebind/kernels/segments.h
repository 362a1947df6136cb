// The offsets of a jagged tensor.
#pragma once

#include "latebind/program/loops.h"

namespace lb {

// Copies the offsets, and fails with `message` if they decrease or leave [0, total].
inline void checked_offsets(i64* out, View<const i64, 1> offsets, i64 total, const char* message) {
  i64 previous = 0;
  bool in_order = true;
  for (i64 n = 0; n < offsets.size[0]; ++n) {
    out[n] = offsets.data[n * offsets.stride[0]];
    in_order &= previous <= out[n];
    previous = out[n];
  }
  if (!in_order || previous > total) fail(LB_RUNTIME_ERROR, "%s", message);
}

// The segment of each row under checked offsets, or -1 for a row outside them all.
inline void segment_ids(lb_host* host, i64* ids, i64 total, const i64* offsets, i64 segments) {
  for (i64 row = 0; row < offsets[0]; ++row) ids[row] = -1;
  for (i64 row = offsets[segments]; row < total; ++row) ids[row] = -1;
  parallel_segments(host, threads_for(host, 2.0 * total), offsets, segments, 1, [=](i64 begin, i64 end, int) {
    for (i64 segment = begin; segment < end; ++segment) {
      // Whole vectors overrun into later segments, which are written next.
      i64 row = offsets[segment];
      for (; row < offsets[segment + 1] && row + kLanes <= offsets[end]; row += kLanes)
        store(ids + row, Vec<i64>(segment), AllLanes{});
      for (; row < offsets[segment + 1]; ++row) ids[row] = segment;
    }
  });
}

}  // namespace lb
