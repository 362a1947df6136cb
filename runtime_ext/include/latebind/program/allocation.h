// Memory that outlives a call, or that a worker thread needs. Running out is an lb::Error.
#pragma once

#include "latebind/program/core.h"

namespace lb {

// Aligned and padded like scratch memory. Null on failure.
void* try_allocate(size_t bytes);
void deallocate(void* block);

// A base for classes that are made with `new`.
struct OnHeap {
  static void* operator new(size_t bytes) {
    if (void* block = try_allocate(bytes)) return block;
    fail(LB_OUT_OF_MEMORY, "cannot allocate %zu bytes", bytes);
  }
  static void* operator new[](size_t bytes) { return operator new(bytes); }
  static void operator delete(void* block) { deallocate(block); }
  static void operator delete[](void* block) { deallocate(block); }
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
