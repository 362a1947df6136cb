// Non-maximum suppression.
#pragma once

#include "latebind/program/core.h"

namespace lb {

// Sets keep[i] unless an earlier kept box overlaps box i by more than `threshold`. Boxes are [n, 4], as
// (x1, y1, x2, y2) in f32 or f64, in descending order of score. Decides exactly as torchvision does.
template <class T>
void suppress(lb_host* host, View<const T, 2> boxes, f64 threshold, bool* keep);

}  // namespace lb
