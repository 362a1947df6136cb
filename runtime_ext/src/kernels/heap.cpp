// Out of line so that programs do not see <stdlib.h>, whose abs and select would compete with ours.
#include "latebind/heap.h"

#include <stdlib.h>

namespace lb {

void* try_allocate(size_t bytes) {
  return aligned_alloc(LB_SCRATCH_PADDING, (bytes / LB_SCRATCH_PADDING + 2) * LB_SCRATCH_PADDING);
}

void deallocate(void* block) { free(block); }

}  // namespace lb
