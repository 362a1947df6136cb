// Stable sorting and top-k selection.
#pragma once

#include "latebind/program/core.h"

namespace lb {

// Writes the first `keep` elements of each sorted row, and their positions, as contiguous [rows, keep].
// Either output may be null. T is any storage type. NaN is greatest, and -0.0 equals 0.0.
template <class T>
void sort(lb_host* host, View<const T, 2> rows, i64 keep, bool descending, T* values, i64* indices);

}  // namespace lb
