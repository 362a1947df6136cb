// The delegate's part of a .pte: a container like an .lbp, with weights but no code.
#pragma once

#include "executorch/arena.h"
#include "package/container.h"

namespace lb::delegate {

// Checked bytes, which may be a read-only mapping. They must outlive this.
class Payload {
 public:
  Payload(const void* data, size_t size, i64 expected_version = 1) : file(checked(data, size), size) {
    const i64 version = file["delegate"]["version"].integer();
    if (version != expected_version)
      fail(LB_RUNTIME_ERROR, "its payload has version %lld, but this delegate reads version %lld",
           (long long)version, (long long)expected_version);
  }

  const std::string& model_id() const { return file["delegate"]["model"].string(); }

 private:
  char* checked(const void* data, size_t size) {
    package::Header header{};
    if (size) memcpy(&header, data, lesser(size, sizeof header));
    package::check_header(header, size);
    constexpr size_t kWidestElement = 16;
    if (uintptr_t(data) % kWidestElement) {
      if (!(aligned_ = allocate_bytes(size))) fail(LB_OUT_OF_MEMORY, "cannot allocate %zu bytes", size);
      data = memcpy(aligned_.get(), data, size);
    }
    package::check_contents(static_cast<const char*>(data), size);
    return const_cast<char*>(static_cast<const char*>(data));
  }

  Bytes aligned_;  // before `file`, which may point into it

 public:
  const package::Container file;
};

}  // namespace lb::delegate
