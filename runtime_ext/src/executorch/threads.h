// The threads that a model runs on: ExecuTorch's, unless its headers leave them out, as the Swift frameworks' do.
#pragma once

#include "latebind/program/core.h"

#if __has_include(<executorch/runtime/kernel/thread_parallel_interface.h>)
#include <executorch/runtime/kernel/thread_parallel_interface.h>

namespace lb::delegate {

inline int32_t thread_count() { return int32_t(greater(executorch::extension::get_thread_count(), 1)); }

inline void run_in_parallel(lb_host*, int32_t count, void (*task)(void*, int32_t), void* closure) {
  static_cast<void>(executorch::extension::parallel_for(0, count, 1, [&](int64_t begin, int64_t end) {
    for (int64_t n = begin; n < end; ++n) task(closure, int32_t(n));
  }));
}

}  // namespace lb::delegate
#else
#include "package/thread_pool.h"

namespace lb::delegate {

inline int32_t thread_count() {
  static const int32_t count = platform::processor_count();
  return count;
}

inline void run_in_parallel(lb_host* host, int32_t count, void (*task)(void*, int32_t), void* closure) {
  package::ThreadPool::run(host->threads, count, task, closure);
}

}  // namespace lb::delegate
#endif
