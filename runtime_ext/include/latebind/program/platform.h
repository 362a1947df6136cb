// All that differs between operating systems. Programs do not include it: <stdlib.h> has an abs of its own.
#pragma once

#include <errno.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#if defined(_WIN32)
#include <malloc.h>
// From <windows.h>, whose macros would rename much of our code.
extern "C" __declspec(dllimport) int __stdcall MultiByteToWideChar(unsigned, unsigned long, const char*, int,
                                                                   wchar_t*, int);
#else
#include <signal.h>
#include <unistd.h>
#endif
#if defined(__linux__)
#include <sched.h>
#include <sys/mman.h>
#endif

#include "latebind/abi.h"

namespace lb::platform {

// Aligned to LB_SCRATCH_PADDING. Null on failure.
inline void* allocate(size_t bytes) {
#if defined(_WIN32)
  return _aligned_malloc(bytes ? bytes : 1, LB_SCRATCH_PADDING);
#else
  void* block = nullptr;  // Android has aligned_alloc only from API level 28.
  return posix_memalign(&block, LB_SCRATCH_PADDING, bytes) ? nullptr : block;
#endif
}

inline void release(void* block) {
#if defined(_WIN32)
  _aligned_free(block);
#else
  free(block);
#endif
}

// Gives back the memory of the whole pages in a range that nothing will read, where the system can.
inline void discard([[maybe_unused]] const void* start, [[maybe_unused]] size_t bytes) {
#if defined(__linux__)
  const uintptr_t page = sysconf(_SC_PAGESIZE);
  const uintptr_t first = (uintptr_t(start) + page - 1) / page * page, end = (uintptr_t(start) + bytes) / page * page;
  if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_DONTNEED);
#endif
}

// `path` is in UTF-8.
inline FILE* open_to_read(const char* path) {
#if defined(_WIN32)
  constexpr unsigned kUtf8 = 65001, kLongest = 32768;
  wchar_t wide[kLongest];
  if (!MultiByteToWideChar(kUtf8, 0, path, -1, wide, kLongest)) return errno = ENOENT, nullptr;
  return _wfopen(wide, L"rbN");
#else
  return fopen(path, "rbe");
#endif
}

// Negative on failure. It leaves the file at its start.
inline int64_t size_of(FILE* file) {
#if defined(_WIN32)
  const int64_t size = _fseeki64(file, 0, SEEK_END) ? -1 : _ftelli64(file);
#else
  const int64_t size = fseeko(file, 0, SEEK_END) ? -1 : ftello(file);
#endif
  if (size >= 0) rewind(file);
  return size;
}

// Those that this process may use.
inline int32_t processor_count() {
#if defined(_WIN32)
  return pthread_num_processors_np();
#elif defined(__wasm__) && !defined(_REENTRANT)
  return 1;
#else
#if defined(__linux__)
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) return CPU_COUNT(&allowed);
#endif
  return int32_t(sysconf(_SC_NPROCESSORS_ONLN));
#endif
}

// A thread that is never joined, and that gets none of the application's signals.
inline bool start_thread(void* (*body)(void*), void* argument) {
  pthread_t thread;
#if defined(_WIN32) || defined(__wasm__)
  const bool started = pthread_create(&thread, nullptr, body, argument) == 0;
#else
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  const bool started = pthread_create(&thread, nullptr, body, argument) == 0;
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
#endif
  if (started) pthread_detach(thread);
  return started;
}

inline void in_each_forked_child([[maybe_unused]] void (*action)()) {
#if !defined(_WIN32) && !defined(__wasm__)
  pthread_atfork(nullptr, nullptr, action);
#endif
}

}  // namespace lb::platform
