// What every program and library kernel uses: errors, scratch memory, views and parallel loops.
#pragma once

#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#include "latebind/abi.h"
#include "latebind/program/old_glibc.h"

#define LB_INLINE inline __attribute__((always_inline))
#define LB_LAMBDA __attribute__((always_inline))

namespace lb {

using i8 = int8_t;
using u8 = uint8_t;
using i16 = int16_t;
using i32 = int32_t;
using i64 = int64_t;
using f32 = float;
using f64 = double;
struct f16 { uint16_t bits; };
struct bf16 { uint16_t bits; };

// Thrown inside the library only: the entry point and each parallel task turn it into a status.
struct Error {
  lb_status status;
  char message[LB_MESSAGE_SIZE];
};

[[noreturn]] __attribute__((cold, noinline, format(printf, 2, 3)))
inline void fail(lb_status status, const char* format, ...) {
  Error error{status, {}};
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(error.message, sizeof error.message, format, arguments);
  va_end(arguments);
  throw error;
}

LB_INLINE constexpr i64 lesser(i64 a, i64 b) { return a < b ? a : b; }
LB_INLINE constexpr i64 greater(i64 a, i64 b) { return a > b ? a : b; }
LB_INLINE constexpr i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }

// A strided tensor, as library kernels take it. Strides count elements.
template <class T, int Rank>
struct View {
  T* data;
  i64 size[Rank ? Rank : 1];
  i64 stride[Rank ? Rank : 1];
};

// Uninitialised memory that lasts until the end of its scope. Make it on the calling thread only.
template <class T>
class Scratch {
 public:
  Scratch(lb_host* host, i64 count) : host_(host) {
    size_t bytes;
    if (count < 0 || __builtin_mul_overflow(count, sizeof(T), &bytes) ||
        !(data_ = static_cast<T*>(host->allocate_scratch(host, bytes))))
      fail(LB_OUT_OF_MEMORY, "cannot allocate %lld elements of %zu bytes", (long long)count, sizeof(T));
  }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() { host_->free_scratch(host_, data_); }
  operator T*() const { return data_; }
  T* get() const { return data_; }

 private:
  lb_host* host_;
  T* data_ = nullptr;
};

// Work is counted in simple operations on one element. A thread is worth waking for this much.
constexpr double kWorkPerThread = 40000;

LB_INLINE int threads_for(const lb_host* host, double work) {
  const double wanted = work / kWorkPerThread;
  return wanted >= host->threads ? host->threads : wanted >= 2 ? int(wanted) : 1;
}

namespace detail {
__attribute__((noinline)) inline void run_threads(lb_host* host, int count, void (*body)(const void*, int),
                                                  const void* closure) {
  if (count <= 1) return body(closure, 0);
  struct Team {
    void (*body)(const void*, int);
    const void* closure;
    bool failed;
    Error error;
  } team;
  team.body = body, team.closure = closure, team.failed = false;
  host->parallel(host, count, [](void* shared, int32_t thread) {
    Team& team = *static_cast<Team*>(shared);
    try {
      team.body(team.closure, thread);
    } catch (const Error& error) {
      if (!__atomic_test_and_set(&team.failed, __ATOMIC_ACQ_REL)) team.error = error;
    }
  }, &team);
  if (team.failed) throw team.error;
}
}  // namespace detail

// Calls body(thread) for each thread < count. They may run in turn, so none may wait for another.
template <class Body>
LB_INLINE void on_threads(lb_host* host, int count, const Body& body) {
  detail::run_threads(host, count, [](const void* closure, int thread) {
    (*static_cast<const Body*>(closure))(thread);
  }, &body);
}

// Calls body(begin, end, thread) on even shares of [0, count) that start at multiples of `align`.
template <class Body>
LB_INLINE void parallel_for(lb_host* host, int threads, i64 count, i64 align, const Body& body) {
  if (count <= 0) return;
  const i64 share = threads > 1 ? ceil_div(ceil_div(count, threads), align) * align : count;
  on_threads(host, threads > 1 ? int(ceil_div(count, share)) : 1, [&](int thread) {
    body(thread * share, lesser(count, (thread + 1) * share), thread);
  });
}

}  // namespace lb
