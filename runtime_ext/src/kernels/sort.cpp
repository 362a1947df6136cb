// Each element becomes an unsigned key that orders as it should. Only keys and positions are sorted, so the
// algorithms exist once for each key width, and values are gathered afterwards with their exact bits.
#include "latebind/kernels/sort.h"

#include "latebind/simd/simd.h"

namespace lb {
namespace {

using u32 = uint32_t;
using u64 = uint64_t;

template <class T>
using KeyOf = Choose<sizeof(T) == 8, u64, u32>;

// Maps a scalar or a Vec to the bits of its key.
template <class T, class V>
LB_INLINE auto key_bits(V x, bool descending) {
  using Bits = With<V, Choose<sizeof(T) == 8, i64, i32>>;
  constexpr auto sign = detail::kSignBit<Bits>;
  Bits key;
  if constexpr (kIsFloat<V>) {
    const Bits size = bits_of(abs(x));
    key = select(isnan(x), Bits(~sign), select(x < Lane<V>(0), -size, size));
  } else {
    key = convert<Lane<Bits>>(x);
  }
  return key ^ (descending ? ~sign : sign);
}

// The rows to sort, with the element type erased.
template <class Key>
struct Rows {
  const char* data;
  i64 count, length, row_stride, stride;  // in bytes for rows, in elements within one
  i64 keep;
  bool descending;
  void* values;
  i64* indices;
  void (*read_keys)(const Rows&, i64 row, i64 begin, i64 end, Key* keys);
  void (*copy_values)(const Rows&, i64 row, i64 begin, i64 end, const i64* order);

  // Records order[0, end - begin) as places [begin, end) of the row's result.
  void write(i64 row, i64 begin, i64 end, const i64* order) const {
    if (values) copy_values(*this, row, begin, end, order);
    if (indices) memcpy(indices + row * keep + begin, order, (end - begin) * sizeof(i64));
  }
};

template <class T>
void read_keys(const Rows<KeyOf<T>>& rows, i64 row, i64 begin, i64 end, KeyOf<T>* keys) {
  const T* from = reinterpret_cast<const T*>(rows.data + row * rows.row_stride);
  auto* to = reinterpret_cast<Choose<sizeof(T) == 8, i64, i32>*>(keys);
  const bool descending = rows.descending;
  i64 i = begin;
  if (rows.stride == 1)
    for (; i + kLanes <= end; i += kLanes)
      store(to + (i - begin), key_bits<T>(load(from + i, AllLanes{}), descending), AllLanes{});
  for (; i < end; ++i) to[i - begin] = key_bits<T>(load(from + i * rows.stride), descending);
}

template <class T>
void copy_values(const Rows<KeyOf<T>>& rows, i64 row, i64 begin, i64 end, const i64* order) {
  const T* from = reinterpret_cast<const T*>(rows.data + row * rows.row_stride);
  T* to = static_cast<T*>(rows.values) + row * rows.keep + begin;
  const i64 stride = rows.stride;
  for (i64 i = 0; i < end - begin; ++i) to[i] = from[order[i] * stride];
}

constexpr i64 kChunk = 512;  // keys or positions held on the stack at a time

// Short rows: an element's place is the number of elements that precede it, counted without branches.
template <class Key>
constexpr i64 kLongestRanked = 640 / sizeof(Key);

template <class Key>
void sort_by_ranks(const Rows<Key>& rows, i64 row) {
  using Signed = Choose<sizeof(Key) == 8, i64, i32>;
  using Lanes = native::Register<Signed>;
  constexpr int width = native::kWidth<Signed>;
  const i64 n = rows.length;
  Key keys[kLongestRanked<Key> + width];
  i64 order[kLongestRanked<Key>];
  rows.read_keys(rows, row, 0, n, keys);
  native::store(keys + n, native::Register<Key>{});
  const auto signed_key = [&](i64 i) LB_LAMBDA { return Signed(keys[i]) ^ detail::kSignBit<Signed>; };
  for (i64 first = 0; first < n; first += width) {
    const i64 last = lesser(first + width, n);
    const Lanes own = Lanes(native::load(keys + first)) ^ detail::kSignBit<Signed>;
    const Lanes place = native::ramp<Signed>(native::UpTo<width>{}) + Signed(first);
    Lanes rank = native::broadcast(Signed(first));  // a comparison gives -1 for true
    for (i64 i = 0; i < first; ++i) rank += signed_key(i) > own;
    for (i64 i = first; i < last; ++i)
      rank -= (signed_key(i) < own) | ((signed_key(i) == own) & (Signed(i) < place));
    for (i64 i = last; i < n; ++i) rank -= signed_key(i) < own;
    for (i64 i = first; i < last; ++i) order[rank[i - first]] = i;
  }
  rows.write(row, 0, rows.keep, order);
}

// Few kept: most keys fail one comparison with the worst of the best so far.
constexpr i64 kMostSelected = 128;

template <class Key>
bool keeps_few(const Rows<Key>& rows) {
  return rows.keep <= kMostSelected && rows.keep * greater(16, 2 * rows.keep) <= rows.length;
}

template <class Key>
struct Best {
  Key keys[kMostSelected];
  i64 order[kMostSelected], count;

  // Offer positions in ascending order, so that the earlier of equal keys stays ahead.
  LB_INLINE void offer(Key key, i64 position, i64 keep) {
    if (count == keep && key >= keys[keep - 1]) return;
    i64 place = count < keep ? count++ : keep - 1;
    for (; place > 0 && keys[place - 1] > key; --place)
      keys[place] = keys[place - 1], order[place] = order[place - 1];
    keys[place] = key, order[place] = position;
  }

  // Gives up, returning false, on input so ordered that most keys have to be inserted.
  bool scan(const Rows<Key>& rows, i64 row, i64 begin, i64 end) {
    constexpr int width = native::kWidth<Key>;
    const i64 keep = rows.keep;
    i64 patience = keep <= 8 ? INT64_MAX : 16 * keep + (end - begin) / keep;
    Key chunk[kChunk];
    count = 0;
    for (i64 start = begin; start < end; start += kChunk) {
      const i64 size = lesser(kChunk, end - start);
      rows.read_keys(rows, row, start, start + size, chunk);
      for (i64 i = 0; i < size; i += width) {
        if (count == keep && i + width <= size) {
          const auto better = native::load(chunk + i) < keys[keep - 1];
          if (!native::mask_bits(native::Register<i32>(better))) continue;
        }
        for (i64 j = i; j < lesser(i + width, size); ++j) offer(chunk[j], start + j, keep);
        if (--patience < 0) return false;
      }
    }
    return true;
  }
};

// Sorts rows with a team of threads, or with one thread and no host.
template <class Key>
class LongRowSorter {
 public:
  static constexpr int kMostDigitBits = 11;

  // The u64 of workspace that one team needs.
  static i64 workspace_size(i64 length, int threads) {
    return threads * ceil_div(sizeof(Share), 8) + 2 * length * (needs_pairs(length, 8 * sizeof(Key)) ? 2 : 1);
  }

  LongRowSorter(lb_host* host, int threads, const Rows<Key>& rows, u64* workspace)
      : host_(host), threads_(threads), rows_(rows), shares_(reinterpret_cast<Share*>(workspace)),
        buffers_(workspace + threads * ceil_div(sizeof(Share), 8)) {}

  void sort(i64 row) {
    if (!keeps_few(rows_) || !select(row)) radix_sort(row);
  }

 private:
  struct Share {
    Key lowest, highest;
    bool scanned;
    Best<Key> best;
    i64 survivors, counts[1 << kMostDigitBits];
  };

  // An item is a key above its position in one word if they fit, and otherwise a Pair.
  struct Pair {
    u64 key, position;
  };
  static LB_INLINE u64 word(u64 item) { return item; }
  static LB_INLINE u64 word(Pair item) { return item.key; }

  static int bit_width(u64 x) { return x ? 64 - __builtin_clzll(x) : 0; }
  static bool needs_pairs(i64 length, int key_bits) { return key_bits + bit_width(length - 1) > 64; }

  template <class Body>
  LB_INLINE void each_share(i64 count, const Body& body) {
    on_threads(host_, threads_, [&](int thread) {
      body(count * thread / threads_, count * (thread + 1) / threads_, shares_[thread]);
    });
  }

  bool select(i64 row) {
    each_share(rows_.length, [&](i64 begin, i64 end, Share& share) {
      share.scanned = share.best.scan(rows_, row, begin, end);
    });
    Best<Key>& best = shares_[0].best;
    for (int thread = 0; thread < threads_; ++thread) {
      const Share& share = shares_[thread];
      if (!share.scanned) return false;
      for (i64 i = 0; thread > 0 && i < share.best.count; ++i)
        best.offer(share.best.keys[i], share.best.order[i], rows_.keep);
    }
    rows_.write(row, 0, rows_.keep, best.order);
    return true;
  }

  void radix_sort(i64 row) {
    Key* keys = reinterpret_cast<Key*>(buffers_);
    each_share(rows_.length, [&](i64 begin, i64 end, Share& share) {
      rows_.read_keys(rows_, row, begin, end, keys + begin);
      Key lowest = ~Key(0), highest = 0;
      for (i64 i = begin; i < end; ++i)
        lowest = keys[i] < lowest ? keys[i] : lowest, highest = keys[i] > highest ? keys[i] : highest;
      share.lowest = lowest, share.highest = highest;
    });
    Key lowest = ~Key(0), highest = 0;
    for (int thread = 0; thread < threads_; ++thread) {
      lowest = detail::below(lowest, shares_[thread].lowest);
      highest = detail::above(highest, shares_[thread].highest);
    }
    const int key_bits = bit_width(highest - lowest);
    if (needs_pairs(rows_.length, key_bits)) sort_items<Pair>(row, lowest, key_bits, 0);
    else sort_items<u64>(row, lowest, key_bits, bit_width(rows_.length - 1));
  }

  // Least significant digit first, over only the bits in which keys differ from the lowest.
  template <class Item>
  void sort_items(i64 row, Key lowest, int key_bits, int position_bits) {
    const Key* keys = reinterpret_cast<Key*>(buffers_);
    const auto from_keys = [=](i64 i) LB_LAMBDA {
      if constexpr (kSame<Item, Pair>) return Pair{u64(keys[i] - lowest), u64(i)};
      else return u64(keys[i] - lowest) << position_bits | i;
    };
    i64 count = rows_.length;
    Item *spare = reinterpret_cast<Item*>(buffers_), *items = spare + count;
    const bool prunes = rows_.keep * 4 <= count && key_bits > widest_digit(count);
    if (prunes) count = prune(items, from_keys, position_bits + key_bits);

    const int passes = int(greater(1, ceil_div(key_bits, widest_digit(count))));
    const int bits = int(ceil_div(key_bits, passes));
    if (!prunes) distribute(items, from_keys, count, position_bits, bits);
    for (int pass = prunes ? 0 : 1; pass < passes; ++pass) {
      Item* const from = items;
      const auto from_items = [from](i64 i) LB_LAMBDA { return from[i]; };
      distribute(spare, from_items, count, position_bits + pass * bits, bits);
      items = spare, spare = from;
    }

    each_share(rows_.keep, [&](i64 begin, i64 end, Share&) {
      const u64 position_mask = (u64(1) << position_bits) - 1;
      i64 order[kChunk];
      for (i64 start = begin; start < end; start += kChunk) {
        const i64 size = lesser(kChunk, end - start);
        for (i64 i = 0; i < size; ++i) {
          if constexpr (kSame<Item, Pair>) order[i] = items[start + i].position;
          else order[i] = items[start + i] & position_mask;
        }
        rows_.write(row, start, start + size, order);
      }
    });
  }

  int widest_digit(i64 count) const {
    return int(lesser(kMostDigitBits, greater(6, bit_width(count / threads_) - 1)));
  }

  // The loops take their operands by value, so that stores to the counts cannot be thought to change them.
  template <class At>
  static void count_digits(i64* counts, At at, i64 begin, i64 end, int shift, u64 mask) {
    memset(counts, 0, (mask + 1) * sizeof(i64));
    for (i64 i = begin; i < end; ++i) ++counts[word(at(i)) >> shift & mask];
  }

  template <class Item, class At>
  static void place(Item* to, i64* starts, At at, i64 begin, i64 end, int shift, u64 mask) {
    for (i64 i = begin; i < end; ++i) {
      const Item item = at(i);
      to[starts[word(item) >> shift & mask]++] = item;
    }
  }

  // Sorts the items at(0) to at(count - 1) by one digit, stably.
  template <class Item, class At>
  void distribute(Item* to, At at, i64 count, int shift, int bits) {
    const u64 mask = (1 << bits) - 1;
    each_share(count, [&](i64 begin, i64 end, Share& share) {
      count_digits(share.counts, at, begin, end, shift, mask);
    });
    counts_to_starts(mask + 1);
    each_share(count, [&](i64 begin, i64 end, Share& share) {
      place(to, share.counts, at, begin, end, shift, mask);
    });
  }

  // Copies, in order, the items whose leading digit leaves them a chance to be kept. Returns their number.
  template <class Item, class At>
  i64 prune(Item* to, At at, int word_bits) {
    const int bits = widest_digit(rows_.length), shift = word_bits - bits;
    each_share(rows_.length, [&](i64 begin, i64 end, Share& share) {
      count_digits(share.counts, at, begin, end, shift, (1 << bits) - 1);
      share.survivors = 0;
    });
    i64 count = 0;
    u64 digits = 0;
    for (; count < rows_.keep; ++digits) {
      for (Share* share = shares_; share < shares_ + threads_; ++share)
        share->survivors += share->counts[digits], count += share->counts[digits];
    }
    each_share(rows_.length, [&](i64 begin, i64, Share& share) {
      Item* next = to;
      for (const Share* earlier = shares_; earlier < &share; ++earlier) next += earlier->survivors;
      const Item* const end = next + share.survivors;
      const At item_at = at;
      for (u64 i = begin, limit = digits; next < end; ++i) {
        const Item item = item_at(i);
        *next = item;
        next += word(item) >> shift < limit;
      }
    });
    return count;
  }

  void counts_to_starts(i64 digits) {
    i64 start = 0;
    for (i64 digit = 0; digit < digits; ++digit) {
      for (int thread = 0; thread < threads_; ++thread) {
        const i64 count = shares_[thread].counts[digit];
        shares_[thread].counts[digit] = start;
        start += count;
      }
    }
  }

  lb_host* host_;
  int threads_;
  const Rows<Key>& rows_;
  Share* shares_;
  u64* buffers_;
};

template <class Key>
void sort_rows(lb_host* host, const Rows<Key>& rows) {
  const i64 n = rows.length;
  const bool few = keeps_few(rows);
  const double row_work = few ? 2.0 * n + 100 * rows.keep : 12.0 * n + 50;
  const int threads = threads_for(host, rows.count * row_work);
  if (n <= kLongestRanked<Key> && !(few && n > 32)) {
    return parallel_for(host, threads, rows.count, 1, [&](i64 begin, i64 end, int) {
      for (i64 row = begin; row < end; ++row) sort_by_ranks(rows, row);
    });
  }

  // A team meets after every pass, so it pays only for rows that are long, and too few to share out.
  using Sorter = LongRowSorter<Key>;
  const int team = threads_for(host, row_work / 4);
  if (team > rows.count) {
    const Scratch<u64> workspace(host, Sorter::workspace_size(n, team));
    Sorter sorter(host, team, rows, workspace);
    for (i64 row = 0; row < rows.count; ++row) sorter.sort(row);
    return;
  }
  const int sorters = int(lesser(threads, rows.count));
  const i64 each = Sorter::workspace_size(n, 1);
  const Scratch<u64> workspace(host, sorters * each);
  parallel_for(host, sorters, rows.count, 1, [&](i64 begin, i64 end, int thread) {
    Sorter sorter(nullptr, 1, rows, workspace + thread * each);
    for (i64 row = begin; row < end; ++row) sorter.sort(row);
  });
}

}  // namespace

template <class T>
void sort(lb_host* host, View<const T, 2> rows, i64 keep, bool descending, T* values, i64* indices) {
  if (keep < 0 || keep > rows.size[1]) fail(LB_RUNTIME_ERROR, "selected index k out of range");
  if (rows.size[0] == 0 || keep == 0) return;
  sort_rows<KeyOf<T>>(host, {reinterpret_cast<const char*>(rows.data), rows.size[0], rows.size[1],
                             rows.stride[0] * i64(sizeof(T)), rows.stride[1], keep, descending, values,
                             indices, read_keys<T>, copy_values<T>});
}

#define LB_INSTANTIATE(T) template void sort(lb_host*, View<const T, 2>, i64, bool, T*, i64*);
LB_INSTANTIATE(bool) LB_INSTANTIATE(u8) LB_INSTANTIATE(i8) LB_INSTANTIATE(i16) LB_INSTANTIATE(i32)
LB_INSTANTIATE(i64) LB_INSTANTIATE(f16) LB_INSTANTIATE(bf16) LB_INSTANTIATE(f32) LB_INSTANTIATE(f64)

}  // namespace lb
