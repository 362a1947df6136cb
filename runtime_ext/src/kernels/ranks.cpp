// Keys that lie close together are ranked through a bitmap of their range, and others by sorting.
#include "latebind/ranks.h"

#include "latebind/loops.h"
#include "latebind/sort.h"

namespace lb {
namespace {

// Up to this many words of bitmap for each key, clearing and counting it costs less than a sort.
constexpr uint64_t kWordsPerKey = 2;

i64 rank_by_bitmap(lb_host* host, i64* ranks, const i64* keys, i64 count, i64 least, i64 words) {
  struct Word {
    uint64_t bits;
    i64 set_before;
  };
  const Scratch<Word> memory(host, words);
  Word* const bitmap = memory;
  memset(bitmap, 0, words * sizeof(Word));
  for (i64 n = 0; n < count; ++n) {
    const uint64_t place = keys[n] - least;
    bitmap[place / 64].bits |= uint64_t(1) << place % 64;
  }
  i64 distinct = 0;
  for (i64 word = 0; word < words; ++word) {
    bitmap[word].set_before = distinct;
    distinct += __builtin_popcountll(bitmap[word].bits);
  }
  parallel_range(host, threads_for(host, 8.0 * count), count, 8, [=](i64 begin, i64 end, int) {
    for (i64 n = begin; n < end; ++n) {
      const uint64_t place = keys[n] - least;
      const Word word = bitmap[place / 64];
      ranks[n] = word.set_before + __builtin_popcountll(word.bits & ((uint64_t(1) << place % 64) - 1));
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
  Minimum<Vec<i64>> lows;
  Maximum<Vec<i64>> highs;
  for_lanes(0, count, [&](i64 n, auto lanes) LB_LAMBDA {
    const Vec<i64> some = load(keys + n, lanes);
    lows.add(some, lanes), highs.add(some, lanes);
  });
  const uint64_t words = uint64_t(highs.across() - lows.across()) / 64 + 1;
  *distinct = words <= kWordsPerKey * count ? rank_by_bitmap(host, ranks, keys, count, lows.across(), words)
                                            : rank_by_sorting(host, ranks, keys, count);
}

}  // namespace lb
