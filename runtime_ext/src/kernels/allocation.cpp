// Out of line so that programs do not see <stdlib.h>, whose abs and select would compete with ours.
#include "latebind/program/allocation.h"

#include "latebind/program/platform.h"

namespace lb {

void* try_allocate(size_t bytes) {
  const size_t padded = (bytes / LB_SCRATCH_PADDING + 2) * LB_SCRATCH_PADDING;
  return padded < bytes ? nullptr : platform::allocate(padded);
}

void deallocate(void* block) { platform::release(block); }

}  // namespace lb
