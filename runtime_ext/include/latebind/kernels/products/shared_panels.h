// Lets all the programs of a package use one packed copy of a weight, which can then replace the original.
#pragma once

#include "latebind/program/core.h"

// Matrices in a weight, and how they are packed. Strides are in elements.
struct lb_panel_layout {
  const void* data;
  int64_t element_size, panel_width, matrices, rows, columns, matrix_stride, row_stride, column_stride;
};

// The host keeps `format` for the programs, and gives it no meaning.
struct lb_panels {
  const void* data;
  int32_t format;
};

// Both functions read the original, so only the host knows when they may be called.
struct lb_packer {
  const void* closure;
  size_t (*measure)(const void* closure, int32_t* format);  // chooses the format, and returns the bytes
  void (*fill)(const void* closure, int32_t format, void* panels);
};

// What a host's `find_symbol` gives for "lb_shared_panels", if it owns the weights.
struct lb_shared_panels {
  // Runs the packer, unless it was asked for this layout before. The panels last as long as the weights.
  // They are null if the data is not in a weight, or memory has run out. The original is then still there.
  lb_panels (*get)(lb_shared_panels*, const lb_panel_layout*, lb_packer);
  // Whether the weight at this address is needed as it is, so that panels would be a second copy.
  bool (*keeps_original)(lb_shared_panels*, const void* data);
};

namespace lb {

inline lb_shared_panels* shared_panels(lb_host* host) {
  return static_cast<lb_shared_panels*>(host->find_symbol ? host->find_symbol(host, "lb_shared_panels") : nullptr);
}

}  // namespace lb
