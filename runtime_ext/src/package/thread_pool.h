// The threads of a process that has no others to lend. Every package shares them.
#pragma once

#include <sched.h>

#include <atomic>
#include <chrono>

#include "latebind/program/lock.h"
#include "latebind/program/platform.h"

namespace lb::package {

class ThreadPool {
 public:
  using Task = void (*)(void*, int32_t);

  // Calls task(closure, n) for each n < count. A caller that finds the pool busy does them all itself.
  static void run(int threads, int32_t count, Task task, void* closure) {
    if (threads > 1 && shared().try_run(count < threads ? count : threads, count, task, closure)) return;
    for (int32_t n = 0; n < count; ++n) task(closure, n);
  }

 private:
  // Longer than the usual gap between two kernels, since waking a thread costs more than a small one.
  static constexpr std::chrono::microseconds kSpin{200};

  // It is never destroyed. The child of a fork has none of its threads, and so starts another.
  static ThreadPool& shared() {
    static ThreadPool* pool = [] {
      platform::in_each_forked_child([] { pool = new ThreadPool; });
      return new ThreadPool;
    }();
    return *pool;
  }

  bool try_run(int threads, int32_t count, Task task, void* closure) {
    if (busy_.exchange(true, std::memory_order_acquire)) return false;
    while (workers_ < threads - 1 && start_worker()) ++workers_;
    task_ = task, closure_ = closure, unfinished_ = count, unclaimed_ = count;
    if (sleepers_ > 0) {
      const Lock lock(mutex_);
      for (int n = 1; n < threads; ++n) pthread_cond_signal(&wake_);
    }
    claim_tasks();
    while (unfinished_ > 0) sched_yield();
    busy_.store(false, std::memory_order_release);
    return true;
  }

  bool start_worker() {
    return platform::start_thread([](void* pool) -> void* { static_cast<ThreadPool*>(pool)->serve(); }, this);
  }

  void claim_tasks() {
    for (int32_t left = unclaimed_; left > 0;) {
      if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
      task_(closure_, left - 1);
      --unfinished_;
      left = unclaimed_;
    }
  }

  [[noreturn]] void serve() {
    for (;; claim_tasks()) {
      const auto deadline = std::chrono::steady_clock::now() + kSpin;
      while (unclaimed_ == 0 && std::chrono::steady_clock::now() < deadline) sched_yield();
      if (unclaimed_ > 0) continue;
      const Lock lock(mutex_);
      ++sleepers_;
      while (unclaimed_ == 0) pthread_cond_wait(&wake_, &mutex_.handle);
      --sleepers_;
    }
  }

  std::atomic<bool> busy_{false};
  std::atomic<int32_t> unclaimed_{0}, unfinished_{0}, sleepers_{0};
  Task task_;
  void* closure_;
  int workers_ = 0;
  Mutex mutex_;
  pthread_cond_t wake_ = PTHREAD_COND_INITIALIZER;  // C++'s needs a recent libstdc++.
};

}  // namespace lb::package
