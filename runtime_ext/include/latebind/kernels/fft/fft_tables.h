// The tables of constants that an FFT of some length needs, kept in a bounded cache that threads share.
#pragma once

#include "latebind/program/allocation.h"

namespace lb::fft {

enum class TableKind { kRoots, kRealFactors, kGridFactors, kChirp };

struct CachedTable;

namespace cache {
// `find` and `create` return a table with one more user, which `release` removes.
CachedTable* find(TableKind kind, i64 n, int element_size);  // null if absent
CachedTable* create(TableKind kind, i64 n, int element_size, i64 count);
void publish(CachedTable* table);
void release(CachedTable* table);
void* elements(CachedTable* table);
}  // namespace cache

// Holds a table for as long as it lives, even if the cache drops it.
template <class T>
class Table {
 public:
  // fill(elements) runs, under no lock, if the table is not in the cache.
  template <class Fill>
  Table(TableKind kind, i64 n, i64 count, const Fill& fill) : Table(cache::find(kind, n, sizeof(T))) {
    if (!table_) {
      table_ = cache::create(kind, n, sizeof(T), count);
      fill(static_cast<T*>(cache::elements(table_)));
      cache::publish(table_);
    }
    data_ = static_cast<const T*>(cache::elements(table_));
  }
  Table(const Table&) = delete;
  ~Table() { cache::release(table_); }
  operator const T*() const { return data_; }

 private:
  explicit Table(CachedTable* table) : table_(table) {}

  CachedTable* table_;
  const T* data_ = nullptr;
};

struct Root {
  f64 re, im;
};

// exp(-2 pi i k / n), exact at multiples of a quarter turn.
Root root_of_unity(i64 k, i64 n);

}  // namespace lb::fft
