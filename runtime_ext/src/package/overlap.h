// Whether strided tensors share memory, exactly: views that only interleave, such as two columns, do not.
#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include "package/strided.h"

namespace lb::package {

// From the first byte of a tensor that is not empty to the end of its last. Strides may be negative.
struct Span {
  uintptr_t begin, end;
};

inline Span span_of(const lb_value& tensor) {
  const i64 size = kDtypes[tensor.dtype].size;
  Span span{uintptr_t(tensor.data), uintptr_t(tensor.data) + uintptr_t(size)};
  for (int dim = 0; dim < tensor.rank; ++dim)
    (tensor.strides[dim] < 0 ? span.begin : span.end) += (tensor.sizes[dim] - 1) * tensor.strides[dim] * size;
  return span;
}

namespace detail {
// Whether `test` holds for the address of any element.
template <class Test>
bool any_address(const lb_value& tensor, int dim, uintptr_t address, const Test& test) {
  if (dim == tensor.rank) return test(address);
  const i64 step = tensor.strides[dim] * kDtypes[tensor.dtype].size;
  for (i64 n = 0; n < (step ? tensor.sizes[dim] : 1); ++n)
    if (any_address(tensor, dim + 1, address + n * step, test)) return true;
  return false;
}

// A bit for each `grain` bytes of a span.
class Marks {
 public:
  Marks(Span span, uintptr_t grain) : span_(span), grain_(grain), bits_((span.end - span.begin) / grain) {}

  // Returns whether any part of the tensor was marked already.
  bool mark(const lb_value& tensor, bool value) {
    const uintptr_t size = kDtypes[tensor.dtype].size;
    return any_address(tensor, 0, uintptr_t(tensor.data), [&](uintptr_t address) {
      for (uintptr_t at = std::max(address, span_.begin); at < std::min(address + size, span_.end); at += grain_) {
        auto bit = bits_[(at - span_.begin) / grain_];
        if (bit) return true;
        bit = value;
      }
      return false;
    });
  }

 private:
  Span span_;
  uintptr_t grain_;
  std::vector<bool> bits_;
};
}  // namespace detail

// Whether two elements lie at one address, as after `expand` or `unfold`.
inline bool repeats_elements(const lb_value& tensor) {
  if (is_contiguous(tensor)) return false;
  std::pair<i64, i64> steps[LB_MAX_RANK];
  int count = 0;
  for (int dim = 0; dim < tensor.rank; ++dim)
    if (tensor.sizes[dim] > 1) steps[count++] = {std::abs(tensor.strides[dim]), tensor.sizes[dim]};
  std::sort(steps, steps + count);
  i64 reach = 0;
  for (int n = 0; n < count; reach += steps[n].first * (steps[n].second - 1), ++n)
    if (steps[n].first <= reach)
      return !steps[n].first || detail::Marks(span_of(tensor), kDtypes[tensor.dtype].size).mark(tensor, true);
  return false;
}

// `written` repeats no elements, and neither is empty.
inline bool overlap(const lb_value& written, const lb_value& other) {
  const Span a = span_of(written), b = span_of(other);
  const Span shared{std::max(a.begin, b.begin), std::min(a.end, b.end)};
  if (shared.begin >= shared.end) return false;
  if (is_contiguous(written) && is_contiguous(other)) return true;
  const uintptr_t steps = kDtypes[written.dtype].size | kDtypes[other.dtype].size | (a.begin - b.begin);
  detail::Marks marks(shared, steps & -steps);
  marks.mark(written, true);
  return marks.mark(other, false);
}

}  // namespace lb::package
