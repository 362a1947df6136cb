// What the Python host borrows from libraries that are installed already: threads, BLAS and XNNPACK.
#pragma once

#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>
#include <string.h>

#ifndef RTLD_DEEPBIND
#define RTLD_DEEPBIND 0
#endif

namespace torch_libraries {

inline void* libtorch;
inline char* xnnpack_path;

// Found through libtorch, so that these are the very threads that PyTorch uses. On macOS they are LLVM's,
// which has GNU's entry points too.
inline void (*start_team)(void (*)(void*), void*, unsigned, unsigned);
inline int (*team_member)();
inline int (*team_size)();
inline int (*stop_team)(int);

template <class F>
void find(F& function, const char* name) {
  function = libtorch ? reinterpret_cast<F>(dlsym(libtorch, name)) : nullptr;
}

inline void open(const char* libtorch_path, const char* xnnpack) {
  libtorch = libtorch_path ? dlopen(libtorch_path, RTLD_NOW | RTLD_LOCAL | RTLD_NOLOAD) : nullptr;
  xnnpack_path = xnnpack ? strdup(xnnpack) : nullptr;
  find(start_team, "GOMP_parallel");
  find(team_member, "omp_get_thread_num");
  find(team_size, "omp_get_num_threads");
  find(stop_team, "omp_pause_resource_all");
  // A child would wait for ever on its parent's threads. We may have started them where eager would
  // not have, so they are stopped before a fork; both processes start new ones when they need them.
  constexpr int kSoftPause = 1;
  if (stop_team) pthread_atfork([] { stop_team(kSoftPause); }, nullptr, nullptr);
}

inline bool has_threads() { return start_team && team_member && team_size; }

// The team is always whole: OpenMP ends the threads that a smaller one leaves out.
inline void run_on_team(int threads, int32_t count, void (*task)(void*, int32_t), void* closure) {
  struct Work {
    int32_t count;
    void (*task)(void*, int32_t);
    void* closure;
  } work{count, task, closure};
  start_team([](void* shared) {
    const Work& work = *static_cast<Work*>(shared);
    for (int32_t n = team_member(); n < work.count; n += team_size()) work.task(work.closure, n);
  }, &work, threads, 0);
}

inline void* find_symbol(const char* name) {
  if (strncmp(name, "xnn_", 4) != 0) return libtorch ? dlsym(libtorch, name) : nullptr;
  static void* const xnnpack = xnnpack_path ? dlopen(xnnpack_path, RTLD_NOW | RTLD_LOCAL | RTLD_DEEPBIND) : nullptr;
  return xnnpack ? dlsym(xnnpack, name) : nullptr;
}

}  // namespace torch_libraries
