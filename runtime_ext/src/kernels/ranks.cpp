// Keys that lie close together are ranked through a bitmap of their range. Others are sorted, after a hash
// table has removed the repeats if there are many.
#include "latebind/kernels/ranks.h"

#include "latebind/kernels/sort.h"
#include "latebind/program/loops.h"

namespace lb {
namespace {

// Up to this many words of bitmap for each key, clearing and counting it costs less than a sort.
constexpr uint64_t kWordsPerKey = 2;
constexpr i64 kLeastHashed = 1024;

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

// Lists the distinct keys in `found`, and gives each key its place there. Returns how many there are, or -1
// if they are more than `most` or collide too often.
i64 number_by_hashing(lb_host* host, i64* numbers, i64* found, i64 most, const i64* keys, i64 count) {
  constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;
  i64 distinct = 0, n = 0, patience = 4 * count;
  // The table grows with the keys found, so that few of them stay in cache.
  for (int bits = 12; n < count; bits += 2) {
    const i64 size = i64(1) << bits;
    const Scratch<i32> table(host, size);
    memset(table, -1, size * sizeof(i32));
    const auto slot_for = [&](i64 key) LB_LAMBDA {
      i64 slot = uint64_t(key) * kGoldenRatio >> (64 - bits);
      for (; table[slot] >= 0 && found[table[slot]] != key; slot = (slot + 1) & (size - 1)) --patience;
      return slot;
    };
    for (i64 number = 0; number < distinct; ++number) table[slot_for(found[number])] = i32(number);
    for (; n < count && distinct < size / 4; ++n) {
      i32& number = table[slot_for(keys[n])];
      if (patience < 0 || (number < 0 && distinct == most)) return -1;
      if (number < 0) found[number = i32(distinct++)] = keys[n];
      numbers[n] = number;
    }
    // Draws from at most a quarter as many values as there are keys would have repeated twice this often.
    if (n < most && double(n - distinct) < double(n) * n / count) return -1;
  }
  return distinct;
}

i64 rank_sparse_keys(lb_host* host, i64* ranks, const i64* keys, i64 count) {
  const i64 most = lesser(count / 4, INT32_MAX);
  const Scratch<i64> found(host, most), ranks_of_found(host, most);
  const i64 distinct = count < kLeastHashed ? -1 : number_by_hashing(host, ranks, found, most, keys, count);
  if (distinct < 0) return rank_by_sorting(host, ranks, keys, count);
  rank_by_sorting(host, ranks_of_found, found, distinct);
  for (i64 n = 0; n < count; ++n) ranks[n] = ranks_of_found[ranks[n]];
  return distinct;
}

}  // namespace

void dense_ranks(lb_host* host, i64* ranks, i64* distinct, const i64* keys, i64 count) {
  *distinct = 0;
  if (count == 0) return;
  Minimum<Vec<i64>> lowest;
  Maximum<Vec<i64>> highest;
  for_lanes(0, count, [&](i64 n, auto lanes) LB_LAMBDA {
    const Vec<i64> some = load(keys + n, lanes);
    lowest.add(some, lanes), highest.add(some, lanes);
  });
  const i64 least = lowest.across(), greatest = highest.across();
  const uint64_t words = uint64_t(greatest - least) / 64 + 1;
  const bool is_dense = words <= kWordsPerKey * count && count <= UINT32_MAX;
  *distinct = is_dense ? rank_by_bitmap(host, ranks, keys, count, least, words)
                       : rank_sparse_keys(host, ranks, keys, count);
}

}  // namespace lb
