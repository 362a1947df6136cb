// Out of line so that programs do not see <stdlib.h>, whose abs and select would compete with ours.
#include "latebind/program/allocation.h"

#include <stdlib.h>

namespace lb {

void* try_allocate(size_t bytes) {
  void* block = nullptr;  // Android has aligned_alloc only from API level 28.
  const size_t padded = (bytes / LB_SCRATCH_PADDING + 2) * LB_SCRATCH_PADDING;
  return padded < bytes || posix_memalign(&block, LB_SCRATCH_PADDING, padded) ? nullptr : block;
}

void deallocate(void* block) { free(block); }

}  // namespace lb
