// Binary search in sorted rows.
#pragma once

#include "latebind/simd.h"

namespace lb {

// out[row, n] is where needles[row, n] belongs in contiguous edges[row]: after equal edges if `right`.
template <class T>
void search(lb_host* host, i64* out, View<const T, 2> edges, View<const T, 2> needles, bool right) {
  const i64 length = edges.size[1], width = needles.size[1], count = needles.size[0] * width;
  parallel_for(host, threads_for(host, 60.0 * count), count, 1, [&](i64 begin, i64 end, int) {
    for (i64 n = begin, row = begin / width, column = begin % width; n < end; ++n) {
      const auto needle = load(needles.data + row * needles.stride[0] + column * needles.stride[1]);
      i64 low = 0, high = length;
      while (low < high) {
        const i64 middle = (low + high) / 2;
        const auto edge = load(edges.data + row * length + middle);
        // Written so that a NaN needle goes last, as in ATen.
        const bool is_after = right ? !(edge > needle) : !(edge >= needle);
        low = is_after ? middle + 1 : low;
        high = is_after ? high : middle;
      }
      out[n] = low;
      if (++column == width) column = 0, ++row;
    }
  });
}

}  // namespace lb
