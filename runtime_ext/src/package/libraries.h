// Loads shared libraries from memory, so that nothing is written to a file system.
#pragma once

#include <dlfcn.h>
#include <elf.h>
#include <errno.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <memory>

#include "latebind/program/lock.h"
#include "package/container.h"

namespace lb::package {

struct Descriptor {
  const int number;
  ~Descriptor() {
    if (number >= 0) close(number);
  }
};

struct CloseLibrary {
  void operator()(void* handle) const { dlclose(handle); }
};
using Library = std::unique_ptr<void, CloseLibrary>;

// The dynamic loader knows a library by its path, and descriptors are reused. So the path spells out
// the file's inode number, in steps that lead nowhere.
inline std::string unique_path(int descriptor) {
  struct stat status{};
  syscall(SYS_fstat, descriptor, &status);  // glibc has the function only from 2.33.
  std::string path = "/proc/self/fd/";
  for (ino_t bits = status.st_ino; bits; bits >>= 1) path += bits & 1 ? ".//" : "./";
  return path + std::to_string(descriptor);
}

// The table of sections comes last. Loading a truncated library would end the process.
inline bool is_whole_library(Blob code) {
  Elf64_Ehdr header;
  if (code.size < sizeof header) return false;
  memcpy(&header, code.data, sizeof header);
  return header.e_shoff <= code.size && size_t(header.e_shnum) * header.e_shentsize <= code.size - header.e_shoff;
}

inline Library open_library(const char* name, Blob code, int flags = 0) {
  if (!is_whole_library(code)) malformed("a library is truncated");
  const Descriptor file{memfd_create(name, MFD_CLOEXEC)};
  while (code.size) {
    const ssize_t written = file.number < 0 ? -1 : write(file.number, code.data, code.size);
    if (written >= 0) code.data += written, code.size -= written;
    else if (errno != EINTR) fail(LB_RUNTIME_ERROR, "cannot hold its code in memory: %s", strerror(errno));
  }
  const std::string path = unique_path(file.number);
  if (void* handle = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL | flags)) return Library(handle);
  std::string why = dlerror();
  if (why.rfind(path, 0) == 0) why.replace(0, path.size(), name);
  fail(LB_RUNTIME_ERROR, "this system cannot load its code: %s", why.c_str());
}

// A bundled library is named after its contents, so packages share it. It is never closed.
inline void* open_bundled_library(const char* name, Blob code) {
  static Mutex mutex;
  const Lock lock(mutex);
  if (void* handle = dlopen(name, RTLD_NOW | RTLD_LOCAL | RTLD_NOLOAD)) return handle;
  // It must not bind to another copy of what it bundles. Sanitizers forbid the flag, so it is not always set.
  int flags = 0;
  for (const char* rival : {"xnn_initialize", "pthreadpool_destroy", "cpuinfo_initialize", "et_pal_init"})
    if (dlsym(RTLD_DEFAULT, rival)) flags = RTLD_DEEPBIND;
  return open_library(name, code, flags).release();
}

}  // namespace lb::package
