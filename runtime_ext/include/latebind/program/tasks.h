// Shares tasks among threads so that a slow or late one holds the others up for one task at most.
#pragma once

#include "latebind/program/core.h"

namespace lb {

// Calls body(task, thread) for each task < count. A thread works through its own even share in order, which
// keeps its data in its cache from one kernel to the next, and then helps with the others'.
template <class Body>
LB_INLINE void share_tasks(lb_host* host, int threads, i64 count, const Body& body) {
  constexpr int kMostShares = 32;
  struct alignas(64) Share {
    i64 next, end;
  } shares[kMostShares];
  const int team = int(lesser(threads, count)), used = int(lesser(team, kMostShares));
  for (int n = 0; n < used; ++n) shares[n] = {count * n / used, count * (n + 1) / used};
  on_threads(host, team, [&](int thread) {
    for (int n = 0; n < used; ++n) {
      Share& share = shares[(thread + n) % used];
      for (i64 task; (task = __atomic_fetch_add(&share.next, 1, __ATOMIC_RELAXED)) < share.end;)
        body(task, thread);
    }
  });
}

// Memory for each thread, which remembers what it was last filled with, since neighbouring tasks share that.
template <class T>
class Workspaces {
 public:
  Workspaces(lb_host* host, int threads, i64 size)
      : step_(ceil_div(size * sizeof(T), kHeader) * kHeader + kHeader), memory_(host, threads * step_) {
    for (int thread = 0; thread < threads; ++thread) turns_to(thread, -1);
  }

  T* operator[](int thread) const { return reinterpret_cast<T*>(memory_ + thread * step_ + kHeader); }

  // Whether the thread's memory has yet to be filled for `contents`, which is not negative.
  bool turns_to(int thread, i64 contents) const {
    i64& held = *reinterpret_cast<i64*>(memory_ + thread * step_);
    const bool differs = contents < 0 || held != contents;
    held = contents;
    return differs;
  }

 private:
  static constexpr i64 kHeader = LB_SCRATCH_PADDING;
  i64 step_;
  Scratch<char> memory_;
};

}  // namespace lb
