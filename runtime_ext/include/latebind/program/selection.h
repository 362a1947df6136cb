// The rows that pass a filter, as one bit each. Kernels turn a block of them into positions as they go.
#pragma once

#include "latebind/program/loops.h"

namespace lb {

class Selection {
 public:
  // Each block has a count of the rows kept before it, so that any thread can start anywhere.
  static constexpr i64 kBlock = 2048, kWordsPerBlock = kBlock / 64;

  static i64 words_for(i64 rows) { return ceil_div(rows, kBlock) * (kWordsPerBlock + 1) + 1; }

  Selection(uint64_t* memory, i64 rows)
      : rows_(rows), blocks_(ceil_div(rows, kBlock)), bits_(memory),
        kept_before_(reinterpret_cast<i64*>(memory + blocks_ * kWordsPerBlock)) {}

  i64 count() const { return kept_before_[blocks_]; }

  // Calls body(begin, end, thread), which marks those rows, and then counts.
  template <class Body>
  LB_INLINE void fill(lb_host* host, int threads, const Body& body) const {
    parallel_range(host, threads, rows_, kBlock, [&](i64 begin, i64 end, int thread) LB_LAMBDA {
      const i64 first = begin / kBlock, last = ceil_div(end, kBlock);
      memset(bits_ + first * kWordsPerBlock, 0, (last - first) * kWordsPerBlock * sizeof *bits_);
      const Body local = body;
      local(begin, end, thread);
      count_blocks(first, last);
    });
    kept_before_[0] = 0;
    for (i64 block = 0; block < blocks_; ++block) kept_before_[block + 1] += kept_before_[block];
  }

  LB_INLINE void mark(i64 row, bool keep) const { bits_[row >> 6] |= uint64_t(keep) << (row & 63); }

  // Words are little-endian, so a vector's bits can be stored on their own.
  LB_INLINE void mark(i64 row, Mask keep) const {
    const Choose<kLanes == 8, uint8_t, uint16_t> bits = to_bits(keep);
    memcpy(reinterpret_cast<char*>(bits_) + (row >> 3), &bits, sizeof bits);
  }

  // The next word may be another thread's, so it is touched only if a kept row lies in it.
  LB_INLINE void mark_unaligned(i64 row, Mask keep) const {
    const uint64_t bits = to_bits(keep);
    bits_[row >> 6] |= bits << (row & 63);
    if (const uint64_t rest = bits >> 1 >> (63 - (row & 63))) bits_[(row >> 6) + 1] |= rest;
  }

  // Calls body(first, last, rows) for runs of [begin, end), where rows[k] is the k-th row kept.
  template <class Body>
  LB_INLINE void for_blocks(i64 begin, i64 end, Body body) const {
    i64 rows[kBlock + kSpill];
    for (i64 block = block_of(begin); begin < end; ++block) {
      const i64 last = lesser(end, kept_before_[block + 1]);
      if (last == begin) continue;
      list(block, rows);
      body(begin, last, static_cast<const i64*>(rows - kept_before_[block]));
      begin = last;
    }
  }

  void write_rows(lb_host* host, i64* out) const {
    parallel_for(host, threads_for(host, 8.0 * count()), count(), 1, [&](i64 begin, i64 end, int) {
      for_blocks(begin, end, [&](i64 first, i64 last, const i64* rows) {
        memcpy(out + first, rows + first, (last - first) * sizeof *out);
      });
    });
  }

 private:
  static constexpr i64 kSpill = 8;  // list() writes whole vectors

  struct BitPositions {
    u8 of[256][8];
    constexpr BitPositions() : of{} {
      for (int byte = 0; byte < 256; ++byte)
        for (int bit = 0, found = 0; bit < 8; ++bit)
          if (byte >> bit & 1) of[byte][found++] = u8(bit);
    }
  };

  __attribute__((noinline)) void count_blocks(i64 first, i64 last) const {
    for (i64 block = first; block < last; ++block) {
      i64 count = 0;
      for (i64 word = 0; word < kWordsPerBlock; ++word)
        count += __builtin_popcountll(bits_[block * kWordsPerBlock + word]);
      kept_before_[block + 1] = count;
    }
  }

  i64 block_of(i64 kept) const {
    i64 low = 0, high = blocks_;
    while (high - low > 1) (kept_before_[(low + high) / 2] <= kept ? low : high) = (low + high) / 2;
    return low;
  }

  // A sparse block is walked bit by bit, and a dense one expanded a byte at a time with no branches.
  __attribute__((noinline)) void list(i64 block, i64* out) const {
    static constexpr BitPositions kPositions;
    const bool is_sparse = kept_before_[block + 1] - kept_before_[block] < kBlock / 16;
    for (i64 start = block * kBlock; start < lesser(rows_, (block + 1) * kBlock); start += 64) {
      uint64_t bits = bits_[start >> 6];
      if (is_sparse) {
        for (; bits; bits &= bits - 1) *out++ = start + __builtin_ctzll(bits);
        continue;
      }
      for (i64 row = start; row < start + 64; row += 8, bits >>= 8) {
#if LB_AVX2 && !LB_AVX512
        store(out, convert<i64>(load(kPositions.of[bits & 255], AllLanes{})) + row, AllLanes{});
#else
        for (int n = 0; n < 8; ++n) out[n] = row + kPositions.of[bits & 255][n];
#endif
        out += __builtin_popcount(bits & 255);
      }
    }
  }

  i64 rows_, blocks_;
  uint64_t* bits_;
  i64* kept_before_;
};

}  // namespace lb
