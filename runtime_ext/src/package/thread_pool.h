// The threads of a process that has no others to lend. Every package shares them.
#pragma once

#include <pthread.h>
#include <signal.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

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
      pthread_atfork(nullptr, nullptr, [] { pool = new ThreadPool; });
      return new ThreadPool;
    }();
    return *pool;
  }

  bool try_run(int threads, int32_t count, Task task, void* closure) {
    if (busy_.exchange(true, std::memory_order_acquire)) return false;
    while (workers_ < threads - 1 && start_worker()) ++workers_;
    task_ = task, closure_ = closure, unfinished_ = count, unclaimed_ = count;
    if (sleepers_ > 0) {
      const std::lock_guard lock(mutex_);
      for (int n = 1; n < threads; ++n) wake_.notify_one();
    }
    claim_tasks();
    while (unfinished_ > 0) std::this_thread::yield();
    busy_.store(false, std::memory_order_release);
    return true;
  }

  // The application's signals are not for these threads.
  bool start_worker() {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    const auto body = [](void* pool) -> void* { static_cast<ThreadPool*>(pool)->serve(); };
    const bool started = pthread_create(&thread, nullptr, body, this) == 0;
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
    if (started) pthread_detach(thread);
    return started;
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
      while (unclaimed_ == 0 && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
      if (unclaimed_ > 0) continue;
      std::unique_lock lock(mutex_);
      ++sleepers_;
      wake_.wait(lock, [&] { return unclaimed_ > 0; });
      --sleepers_;
    }
  }

  std::atomic<bool> busy_{false};
  std::atomic<int32_t> unclaimed_{0}, unfinished_{0}, sleepers_{0};
  Task task_;
  void* closure_;
  int workers_ = 0;
  std::mutex mutex_;
  std::condition_variable wake_;
};

}  // namespace lb::package
