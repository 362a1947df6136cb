// The memory of a model's intermediate values, which need no bound.
#pragma once

#include "package/bytes.h"

namespace lb::delegate {

using package::allocate_bytes;
using package::Bytes;

// Places each block in the first gap of one region. A block that ends beyond the region keeps its place but
// comes from the heap, and after the call the region grows to hold it. So a repeated call allocates nothing.
class Arena {
 public:
  Arena() = default;
  Arena(const Arena&) = delete;

  void* allocate(size_t bytes) {
    if (bytes > SIZE_MAX / 4) return nullptr;
    const size_t size = (bytes + 2 * sizeof(Block) - 1) / sizeof(Block) * sizeof(Block);
    Block* before = &first_;
    while (before->next && before->next->start - before->end < size) before = before->next;
    const size_t start = before->end, end = start + size;
    char* memory = end <= capacity_ ? region_.get() + start : allocate_bytes(size).release();
    if (!memory) return nullptr;
    Block* block = new (memory) Block{start, end, before, before->next};
    if (block->next) block->next->previous = block;
    before->next = block;
    if (end > needed_) needed_ = end;
    return block + 1;
  }

  void release(void* data) {
    Block* block = static_cast<Block*>(data) - 1;
    block->previous->next = block->next;
    if (block->next) block->next->previous = block->previous;
    if (block->end > capacity_) platform::release(block);
  }

  // Releases every block. What a failed call asked for is no guide to the next.
  void end_call(bool succeeded) {
    while (first_.next) release(first_.next + 1);
    if (succeeded && needed_ > capacity_) {
      const size_t wanted = needed_ + needed_ / 4;  // Sizes vary from call to call.
      region_.reset();
      region_ = allocate_bytes(wanted);
      capacity_ = region_ ? wanted : 0;
    }
    needed_ = 0;
  }

 private:
  // Precedes its data. The blocks in use form a list, in order of place.
  struct alignas(LB_SCRATCH_PADDING) Block {
    size_t start, end;
    Block *previous, *next;
  };

  Block first_{};  // empty, and always in the list
  Bytes region_;
  size_t capacity_ = 0, needed_ = 0;
};

}  // namespace lb::delegate
