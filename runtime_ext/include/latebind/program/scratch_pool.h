// Keeps freed scratch blocks for the next call, which would otherwise fault their pages in again.
#pragma once

#include <string.h>

#include "latebind/program/platform.h"

#ifdef __SANITIZE_ADDRESS__
// Each block is new and has no padding, so that the sanitizer sees any use past its end or after its release.
struct ScratchPool {
  void* allocate(size_t bytes) { return lb::platform::allocate(bytes); }
  void release(void* data) { lb::platform::release(data); }
};
#else
class ScratchPool {
 public:
  ~ScratchPool() {
    while (count_) lb::platform::release(remove(0));
  }

  void* allocate(size_t bytes) {
    if (bytes > SIZE_MAX / 2) return nullptr;
    int best = -1;
    for (int n = count_ - 1; n >= 0; --n) {
      const size_t capacity = spare_[n]->capacity;
      const bool fits = capacity >= bytes && capacity <= 4 * bytes + 4096;
      if (fits && (best < 0 || capacity < spare_[best]->capacity)) best = n;
    }
    if (best >= 0) return remove(best) + 1;
    drop_those_outgrown_by(bytes);
    // Sizes vary from call to call, so a little extra lets the block serve again.
    const size_t capacity = bytes + (bytes < kMostBytes ? bytes / 8 : 0) + 256;
    void* block = nullptr;
    while (!(block = lb::platform::allocate(sizeof(Header) + capacity + LB_SCRATCH_PADDING))) {
      if (!count_) return nullptr;
      lb::platform::release(remove(0));
    }
    static_cast<Header*>(block)->capacity = capacity;
    return static_cast<Header*>(block) + 1;
  }

  void release(void* data) {
    Header* block = static_cast<Header*>(data) - 1;
    if (block->capacity > kMostBytes) return lb::platform::release(block);
    while (count_ == kMostBlocks || bytes_ + block->capacity > kMostBytes) lb::platform::release(remove(0));
    spare_[count_++] = block;
    bytes_ += block->capacity;
  }

 private:
  struct alignas(LB_SCRATCH_PADDING) Header {
    size_t capacity;
  };
  static constexpr int kMostBlocks = 48;
  static constexpr size_t kMostBytes = size_t(256) << 20;

  // Inputs have grown, so those blocks will not serve again. `free` alone would leave their pages resident.
  void drop_those_outgrown_by(size_t bytes) {
    constexpr size_t kLeastToDiscard = 64 << 10;
    for (int n = count_ - 1; n >= 0; --n) {
      if (spare_[n]->capacity >= bytes || spare_[n]->capacity < bytes / 2) continue;
      Header* block = remove(n);
      if (block->capacity > kLeastToDiscard) lb::platform::discard(block + 1, block->capacity);
      lb::platform::release(block);
    }
  }

  Header* remove(int n) {
    Header* block = spare_[n];
    memmove(spare_ + n, spare_ + n + 1, (--count_ - n) * sizeof *spare_);
    bytes_ -= block->capacity;
    return block;
  }

  Header* spare_[kMostBlocks];  // oldest first
  int count_ = 0;
  size_t bytes_ = 0;
};
#endif
