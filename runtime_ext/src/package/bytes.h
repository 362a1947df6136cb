// Memory of a host's own that a program may use as it does scratch memory.
#pragma once

#include <stdlib.h>

#include <memory>

#include "latebind/program/core.h"

namespace lb::package {

struct FreeBytes {
  void operator()(char* bytes) const { free(bytes); }
};
using Bytes = std::unique_ptr<char, FreeBytes>;

// Aligned and padded. Null on failure.
inline Bytes allocate_bytes(size_t count) {
  void* bytes = nullptr;
  if (count > SIZE_MAX / 2 || posix_memalign(&bytes, LB_SCRATCH_PADDING, count + LB_SCRATCH_PADDING)) return {};
  return Bytes(static_cast<char*>(bytes));
}

}  // namespace lb::package
