#include "latebind/kernels/fft/fft_tables.h"

#include "latebind/program/lock.h"

namespace lb::fft {

struct CachedTable : OnHeap {
  CachedTable(TableKind kind, i64 n, int element_size, i64 count)
      : kind(kind), n(n), element_size(element_size), bytes(count * element_size), elements(bytes) {}

  TableKind kind;
  i64 n;
  int element_size;
  i64 bytes;
  HeapArray<char> elements;
  int users = 1;
};

namespace cache {
namespace {

constexpr int kMostTables = 64;
constexpr i64 kMostBytes = i64(128) << 20;

struct Recent {
  ~Recent() {
    const Lock lock(mutex);
    while (count) drop_oldest();
  }

  void drop_oldest() {
    bytes -= tables[--count]->bytes;
    release(tables[count]);
  }

  // Puts a table first, over the place it had.
  void promote(CachedTable* table, int place) {
    memmove(tables + 1, tables, place * sizeof *tables);
    tables[0] = table;
    __atomic_add_fetch(&table->users, 1, __ATOMIC_RELAXED);
  }

  Mutex mutex;
  CachedTable* tables[kMostTables] = {};  // most recently used first
  int count = 0;
  i64 bytes = 0;
} recent;

}  // namespace

CachedTable* find(TableKind kind, i64 n, int element_size) {
  const Lock lock(recent.mutex);
  for (int place = 0; place < recent.count; ++place) {
    CachedTable* table = recent.tables[place];
    if (table->kind != kind || table->n != n || table->element_size != element_size) continue;
    recent.promote(table, place);
    return table;
  }
  return nullptr;
}

CachedTable* create(TableKind kind, i64 n, int element_size, i64 count) {
  return new CachedTable(kind, n, element_size, count);
}

void publish(CachedTable* table) {
  if (table->bytes > kMostBytes) return;
  const Lock lock(recent.mutex);
  while (recent.count == kMostTables || recent.bytes + table->bytes > kMostBytes) recent.drop_oldest();
  recent.bytes += table->bytes;
  recent.promote(table, recent.count++);
}

void release(CachedTable* table) {
  if (table && __atomic_sub_fetch(&table->users, 1, __ATOMIC_ACQ_REL) == 0) delete table;
}

void* elements(CachedTable* table) { return table->elements; }

}  // namespace cache

Root root_of_unity(i64 k, i64 n) {
  constexpr f64 kQuarterTurn = 1.5707963267948966;
  const i64 quarters = (4 * k + n / 2) / n;
  const f64 angle = kQuarterTurn * f64(4 * k - quarters * n) / f64(n);
  const f64 cosine = __builtin_cos(angle), sine = __builtin_sin(angle);
  switch (quarters % 4) {
    case 0: return {cosine, -sine};
    case 1: return {-sine, -cosine};
    case 2: return {-cosine, sine};
    default: return {sine, cosine};
  }
}

}  // namespace lb::fft
