#include "latebind/kernels/random.h"

#include "latebind/program/loops.h"
#include "latebind/program/own_generator.h"
#include "latebind/simd/math.h"

namespace lb {
namespace {

constexpr int kWords = LB_GENERATOR_WORDS;
constexpr f64 kTurn = 6.283185307179586;

// MT19937, by Matsumoto and Nishimura.
class Stream {
 public:
  explicit Stream(lb_generator& state) : state_(state), used_(state.used) { temper(); }
  Stream(const Stream&) = delete;
  ~Stream() { state_.used = used_; }

  LB_INLINE uint32_t word() {
    if (used_ == kWords) advance(), temper(), used_ = 0;
    return tempered_[used_++];
  }

  LB_INLINE uint64_t two_words() {
    const uint64_t high = word();
    return high << 32 | word();
  }

  template <class T>
  LB_INLINE T uniform() {
    if constexpr (sizeof(T) == 4) return f32(i32(word() & 0xffffff)) * 0x1p-24f;
    else return f64(i64(two_words() & ((uint64_t(1) << 53) - 1))) * 0x1p-53;
  }

  // Box and Muller's method gives two at a time.
  f64 normal() {
    const f64 spare = state_.spare_normal;
    state_.spare_normal = 0;
    if (!(state_.has_spare_normal ^= 1)) return spare;
    const f64 angle = kTurn * uniform<f64>();
    const f64 radius = __builtin_sqrt(-2 * __builtin_log1p(-uniform<f64>()));
    state_.spare_normal = radius * __builtin_sin(angle);
    return radius * __builtin_cos(angle);
  }

 private:
  // Each stretch has a fixed length and reads far from where it writes, so the compiler vectorises it.
  template <int kBegin, int kEnd, int kNext, int kFar>
  LB_INLINE void twist() {
    uint32_t* const words = state_.words;
    for (int n = kBegin; n < kEnd; ++n) {
      const uint32_t joined = (words[n] & 0x80000000) | (words[n + kNext] & 0x7fffffff);
      words[n] = words[n + kFar] ^ joined >> 1 ^ (-(joined & 1) & 0x9908b0df);
    }
  }

  __attribute__((noinline)) void advance() {
    twist<0, 224, 1, 397>(), twist<224, 227, 1, 397>();
    twist<227, 619, 1, -227>(), twist<619, 623, 1, -227>(), twist<623, 624, -623, -227>();
  }

  __attribute__((noinline)) void temper() {
    memcpy(tempered_, state_.words, sizeof tempered_);
    for (uint32_t& word : tempered_) {
      word ^= word >> 11, word ^= word << 7 & 0x9d2c5680;
      word ^= word << 15 & 0xefc60000, word ^= word >> 18;
    }
  }

  lb_generator& state_;
  i64 used_;
  uint32_t tempered_[kWords];
};

// For a host that has no generator.
lb_status lend_own_generator(lb_host*, void (*draw)(lb_generator*, const void*), const void* closure) {
  static OwnGenerator own;
  return own.lend(draw, closure);
}

// `body` may run more than once.
template <class Body>
void with_stream(lb_host* host, const Body& body) {
  void* const found = host->find_symbol ? host->find_symbol(host, "lb_lend_generator") : nullptr;
  lb_lend_generator* const lend = found ? reinterpret_cast<lb_lend_generator*>(found) : lend_own_generator;
  const lb_status status = lend(host, [](lb_generator* state, const void* closure) {
    Stream stream(*state);
    (*static_cast<const Body*>(closure))(stream);
  }, &body);
  if (status) fail(status, "the host could not lend its random number generator");
}

template <class T, class Draw>
void fill(lb_host* host, T* values, i64 count, const Draw& draw) {
  if (count == 0) return;
  with_stream(host, [&](Stream& stream) {
    for (i64 n = 0; n < count; ++n) values[n] = draw(stream);
  });
}

// In each block of uniform values, the first half gives radii and the second half angles.
constexpr i64 kBlock = 16, kHalf = kBlock / 2;

template <class T>
void uniform_to_normal(T* values, i64 blocks) {
  constexpr i64 kBatch = 32;
  T first[kBatch * kHalf], second[kBatch * kHalf];
  for (; blocks > 0; blocks -= kBatch, values += kBatch * kBlock) {
    const i64 batch = lesser(blocks, kBatch);
    for (i64 n = 0; n < batch; ++n) {
      memcpy(first + n * kHalf, values + n * kBlock, sizeof(T) * kHalf);
      memcpy(second + n * kHalf, values + n * kBlock + kHalf, sizeof(T) * kHalf);
    }
    for_lanes(i64(0), batch * kHalf, [&](i64 n, auto lanes) LB_LAMBDA {
      const Vec<T> radius = sqrt(T(-2) * log(T(1) - load(first + n, lanes)));
      const Vec<T> angle = T(kTurn) * load(second + n, lanes);
      store(first + n, radius * cos(angle), lanes);
      store(second + n, radius * sin(angle), lanes);
    });
    for (i64 n = 0; n < batch; ++n) {
      memcpy(values + n * kBlock, first + n * kHalf, sizeof(T) * kHalf);
      memcpy(values + n * kBlock + kHalf, second + n * kHalf, sizeof(T) * kHalf);
    }
  }
}

}  // namespace

template <class T>
void draw_uniform(lb_host* host, T* values, i64 count) {
  fill(host, values, count, [](Stream& stream) { return stream.uniform<T>(); });
}

template <class T>
void draw_normal(lb_host* host, T* values, i64 count, bool is_contiguous) {
  if (count < kBlock || !is_contiguous)
    return fill(host, values, count, [](Stream& stream) { return T(stream.normal()); });
  // If the last block is not whole, one more is drawn, and overwrites the end.
  T last[kBlock];
  const bool has_rest = count % kBlock != 0;
  with_stream(host, [&](Stream& stream) {
    for (i64 n = 0; n < count; ++n) values[n] = stream.uniform<T>();
    for (i64 n = 0; has_rest && n < kBlock; ++n) last[n] = stream.uniform<T>();
  });
  parallel_for(host, threads_for(host, 16.0 * count), count / kBlock, 1,
               [&](i64 begin, i64 end, int) { uniform_to_normal(values + begin * kBlock, end - begin); });
  if (!has_rest) return;
  uniform_to_normal(last, 1);
  memcpy(values + count - kBlock, last, sizeof last);
}

void draw_bernoulli(lb_host* host, bool* values, i64 count, f64 probability) {
  fill(host, values, count, [=](Stream& stream) { return stream.uniform<f64>() < probability; });
}

void draw_integers(lb_host* host, i64* values, i64 count, i64 low, i64 high) {
  const uint64_t range = uint64_t(high) - uint64_t(low);
  if (range < 1 << 28) fill(host, values, count, [=](Stream& stream) { return low + stream.word() % uint32_t(range); });
  else fill(host, values, count, [=](Stream& stream) { return i64(low + stream.two_words() % range); });
}

void draw_permutation(lb_host* host, i64* values, i64 count) {
  if (count == 1) values[0] = 0;
  if (count <= 1) return;
  with_stream(host, [&](Stream& stream) {
    for (i64 n = 0; n < count; ++n) values[n] = n;
    const bool is_long = count >= UINT32_MAX / 20;  // one word would be too uneven
    for (i64 n = 0; n < count - !is_long; ++n) {
      const i64 other = is_long ? stream.two_words() % (n + 1) : n + stream.word() % uint32_t(count - n);
      const i64 moved = values[n];
      values[n] = values[other], values[other] = moved;
    }
  });
}

template void draw_uniform(lb_host*, f32*, i64);
template void draw_uniform(lb_host*, f64*, i64);
template void draw_normal(lb_host*, f32*, i64, bool);
template void draw_normal(lb_host*, f64*, i64, bool);

}  // namespace lb
