// Where a library kernel keeps what it derives from constant weights.
#pragma once

#include "latebind/program/allocation.h"
#include "latebind/program/lock.h"

namespace lb {

// One per call site, in the program's instance. Any number of threads may use it at once.
class WeightCache {
 public:
  struct Entry : OnHeap {
    virtual ~Entry() = default;
    int users = 1;
  };

  // Keeps an entry alive while a call uses it, even if another call replaces it.
  template <class E>
  class Use {
   public:
    explicit Use(E* entry) : entry_(entry) {}
    Use(Use&& other) : entry_(other.entry_) { other.entry_ = nullptr; }
    ~Use() { release(entry_); }
    E* operator->() const { return entry_; }
    E& operator*() const { return *entry_; }

   private:
    E* entry_;
  };

  WeightCache() = default;
  WeightCache(const WeightCache&) = delete;
  ~WeightCache() { release(entry_); }

  // The entry made for the bytes of `key`, which identify the weights. `make` returns a new E.
  // A key has no padding, so it holds addresses as i64: a pointer may be narrower.
  template <class E, class Key, class Make>
  Use<E> get(const Key& key, const Make& make) {
    static_assert(sizeof key <= sizeof key_ && __has_unique_object_representations(Key));
    const Lock lock(mutex_);
    if (!entry_ || kind_ != &kKind<E> || memcmp(key_, &key, sizeof key)) {
      Entry* fresh = make();
      release(entry_);
      entry_ = fresh, kind_ = &kKind<E>;
      memcpy(key_, &key, sizeof key);
    }
    __atomic_add_fetch(&entry_->users, 1, __ATOMIC_RELAXED);
    return Use<E>(static_cast<E*>(entry_));
  }

  template <class T>
  struct Array : Entry {
    explicit Array(i64 count) : elements(count) {}
    HeapArray<T> elements;
  };

  // An entry of `count` elements, which fill(elements) writes.
  template <class T, class Key, class Fill>
  Use<Array<T>> array(const Key& key, i64 count, const Fill& fill) {
    return get<Array<T>>(key, [&] {
      const Use<Array<T>> made(new Array<T>(count));  // frees it, should `fill` fail
      fill(made->elements.get());
      ++made->users;
      return &*made;
    });
  }

 private:
  template <class E>
  static inline char kKind;  // its address tells the types of entries apart

  static void release(Entry* entry) {
    if (entry && __atomic_sub_fetch(&entry->users, 1, __ATOMIC_ACQ_REL) == 0) delete entry;
  }

  Mutex mutex_;
  Entry* entry_ = nullptr;
  const char* kind_ = nullptr;
  char key_[256];
};

}  // namespace lb
