// A host for the library kernels: real threads, and scratch memory that is poisoned and checked.
#pragma once

#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>

#include "latebind/program/core.h"

using namespace lb;

namespace test {

static int threads = 1;
static void* libraries[2];
static int xnnpack_runs;
static int (*run_operator)(void*, void*);

constexpr size_t kHeader = LB_SCRATCH_PADDING;
constexpr int kPoison = 0xff;  // a NaN in every float type

static void* allocate_scratch(lb_host*, size_t bytes) {
  char* block = static_cast<char*>(aligned_alloc(kHeader, (bytes / kHeader + 3) * kHeader));
  memset(block, kPoison, kHeader + bytes + LB_SCRATCH_PADDING);
  memcpy(block, &bytes, sizeof bytes);
  return block + kHeader;
}

static void free_scratch(lb_host* host, void* data) {
  u8* block = static_cast<u8*>(data) - kHeader;
  size_t bytes;
  memcpy(&bytes, block, sizeof bytes);
  for (size_t i = 0; i < LB_SCRATCH_PADDING; ++i)
    if (block[kHeader + bytes + i] != kPoison) strcpy(host->message, "wrote past scratch memory");
  free(block);
}

static void parallel(lb_host*, i32 count, void (*task)(void*, i32), void* closure) {
  struct Worker {
    pthread_t handle;
    void (*task)(void*, i32);
    void* closure;
    i32 number;
  } workers[16];
  for (i32 i = 0; i < count; ++i) {
    workers[i] = {{}, task, closure, i};
    pthread_create(&workers[i].handle, nullptr, [](void* own) -> void* {
      const Worker& worker = *static_cast<Worker*>(own);
      worker.task(worker.closure, worker.number);
      return nullptr;
    }, workers + i);
  }
  for (i32 i = 0; i < count; ++i) pthread_join(workers[i].handle, nullptr);
}

static int counted_run(void* op, void* pool) {
  __atomic_add_fetch(&xnnpack_runs, 1, __ATOMIC_RELAXED);
  return run_operator(op, pool);
}

static void* find_symbol(lb_host*, const char* name) {
  void* library = libraries[strncmp(name, "xnn_", 4) != 0];
  void* symbol = library ? dlsym(library, name) : nullptr;
  if (!symbol || strcmp(name, "xnn_run_operator")) return symbol;
  run_operator = reinterpret_cast<decltype(run_operator)>(symbol);
  return reinterpret_cast<void*>(counted_run);
}

// Returns null, or why the call failed.
template <class Call>
const char* run(const Call& call) {
  static thread_local lb_host host;
  host = {};
  host.threads = threads, host.parallel = parallel, host.find_symbol = find_symbol;
  host.allocate_scratch = allocate_scratch, host.free_scratch = free_scratch;
  try {
    call(&host);
  } catch (const Error& error) {
    strcpy(host.message, error.message);
  }
  return host.message[0] ? host.message : nullptr;
}

}  // namespace test

extern "C" void set_threads(i64 count) { test::threads = int(count); }
extern "C" void set_libraries(void* xnnpack, void* blas) {
  test::libraries[0] = xnnpack, test::libraries[1] = blas;
}
extern "C" int xnnpack_runs() { return test::xnnpack_runs; }

#define RUN(...) return test::run([&](lb_host* host) { __VA_ARGS__; })
