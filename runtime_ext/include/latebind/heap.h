// Memory that outlives a call, or that a worker thread needs. Running out is an lb::Error.
#pragma once

#include "latebind/core.h"

namespace lb {

// Aligned and padded like scratch memory. Release it with __builtin_free.
inline void* try_allocate(size_t bytes) {
  return __builtin_aligned_alloc(LB_SCRATCH_PADDING, (bytes / LB_SCRATCH_PADDING + 2) * LB_SCRATCH_PADDING);
}

// A base for classes that are made with `new`.
struct OnHeap {
  static void* operator new(size_t bytes) {
    if (void* block = try_allocate(bytes)) return block;
    fail(LB_OUT_OF_MEMORY, "cannot allocate %zu bytes", bytes);
  }
  static void* operator new[](size_t bytes) { return operator new(bytes); }
  static void operator delete(void* block) { __builtin_free(block); }
  static void operator delete[](void* block) { __builtin_free(block); }
};

// Uninitialised elements of a plain type.
template <class T>
class HeapArray {
 public:
  explicit HeapArray(i64 count) : data_(static_cast<T*>(OnHeap::operator new(count * sizeof(T)))) {}
  HeapArray(const HeapArray&) = delete;
  ~HeapArray() { OnHeap::operator delete(data_); }
  operator T*() const { return data_; }
  T* get() const { return data_; }

 private:
  T* data_;
};

}  // namespace lb
