// Lets a program tell its host what it is about to overwrite, so that a failed call can be undone.
#pragma once

#include "latebind/program/core.h"

// What a host's `find_symbol` gives for "lb_undo_log". A host that keeps no state has none.
struct lb_undo_log {
  bool (*save)(lb_undo_log*, void* data, size_t bytes);  // false if it is out of memory
};

namespace lb {

// Saves the `length` elements from each of `starts` that is not negative, or else all `size` of the state.
template <class T>
void save_for_undo(lb_host* host, T* state, i64 size, const i64* starts, i64 count, i64 length) {
  auto* log = static_cast<lb_undo_log*>(host->find_symbol(host, "lb_undo_log"));
  if (!log) return;
  const auto save = [&](T* data, i64 elements) {
    if (!log->save(log, data, elements * sizeof(T)))
      fail(LB_OUT_OF_MEMORY, "cannot allocate the memory to save the model's state in");
  };
  constexpr i64 kBytesWorthARun = 64;  // Copying this much takes as long as starting one.
  if (count >= size * i64(sizeof(T)) / (length * i64(sizeof(T)) + kBytesWorthARun)) return save(state, size);
  for (i64 n = 0; n < count; ++n)
    if (starts[n] >= 0 && starts[n] <= size - length) save(state + starts[n], length);
}

}  // namespace lb
