// Keys that lie close together are ranked through a bitmap of their range, and others by sorting.
#include "latebind/ranks.h"

#include "latebind/loops.h"
#include "latebind/sort.h"

namespace lb {
namespace {

// Up to this many words of bitmap for each key, clearing and counting it costs less than a sort.
constexpr uint64_t kWordsPerKey = 2;

i64 rank_by_bitmap(lb_host* host, i64* ranks, const i64* keys, i64 count, i64 least, i64 words) {
  const Scratch<uint64_t> bits_memory(host, words);
  const Scratch<uint32_t> counts_memory(host, words);
  uint64_t* const bits = bits_memory;
  uint32_t* const set_before = counts_memory;
  memset(bits, 0, words * sizeof *bits);
  for (i64 n = 0; n < count; ++n) {
    const uint64_t place = keys[n] - least;
    bits[place / 64] |= uint64_t(1) << place % 64;
  }
  i64 distinct = 0;
  for (i64 word = 0; word < words; ++word) {
    set_before[word] = distinct;
    distinct += __builtin_popcountll(bits[word]);
  }
  parallel_range(host, threads_for(host, 8.0 * count), count, 8, [=](i64 begin, i64 end, int) {
    for (i64 n = begin; n < end; ++n) {
      const uint64_t place = keys[n] - least, word = place / 64;
      ranks[n] = set_before[word] + __builtin_popcountll(bits[word] & ((uint64_t(1) << place % 64) - 1));
    }
  });
  return distinct;
}

i64 rank_by_sorting(lb_host* host, i64* ranks, const i64* keys, i64 count) {
  const Scratch<i64> sorted(host, count), order(host, count);
  sort<i64>(host, {keys, {1, count}, {count, 1}}, count, false, sorted, order);
  i64 rank = 0;
  for (i64 n = 0; n < count; ++n) {
    rank += n > 0 && sorted[n] != sorted[n - 1];
    ranks[order[n]] = rank;
  }
  return rank + 1;
}

}  // namespace

void dense_ranks(lb_host* host, i64* ranks, i64* distinct, const i64* keys, i64 count) {
  *distinct = 0;
  if (count == 0) return;
  i64 least = keys[0], greatest = keys[0];
  for (i64 n = 1; n < count; ++n) least = lesser(least, keys[n]), greatest = greater(greatest, keys[n]);
  const uint64_t words = uint64_t(greatest - least) / 64 + 1;
  const bool is_dense = words <= kWordsPerKey * count && count <= UINT32_MAX;
  *distinct = is_dense ? rank_by_bitmap(host, ranks, keys, count, least, words)
                       : rank_by_sorting(host, ranks, keys, count);
}

}  // namespace lb
