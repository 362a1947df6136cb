// Memory of a host's own that a program may use as it does scratch memory.
#pragma once

#include <memory>

#include "latebind/program/core.h"
#include "latebind/program/platform.h"

namespace lb::package {

struct FreeBytes {
  void operator()(char* bytes) const { platform::release(bytes); }
};
using Bytes = std::unique_ptr<char, FreeBytes>;

// Aligned and padded. Null on failure.
inline Bytes allocate_bytes(size_t count) {
  return Bytes(count > SIZE_MAX / 2 ? nullptr : static_cast<char*>(platform::allocate(count + LB_SCRATCH_PADDING)));
}

}  // namespace lb::package
