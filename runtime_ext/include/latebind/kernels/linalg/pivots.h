// From a factorisation's row exchanges to the order that they leave.
#pragma once

#include "latebind/program/core.h"

namespace lb {

// `order` is [batch, rows], and `pivots` is [batch, count].
inline void pivoted_order(i64* order, const i32* pivots, i64 batch, i64 rows, i64 count) {
  for (i64 index = 0; index < batch; ++index, order += rows, pivots += count) {
    for (i64 row = 0; row < rows; ++row) order[row] = row;
    for (i64 row = 0; row < count; ++row) {
      const i64 other = pivots[row] - i64(1), held = order[row];
      if (other < 0 || other >= rows) fail(LB_RUNTIME_ERROR, "pivots must be between 1 and the number of rows");
      order[row] = order[other], order[other] = held;
    }
  }
}

}  // namespace lb
