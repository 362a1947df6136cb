// A private copy of a whole file, so that nothing can change it once it has been checked.
#pragma once

#include "package/bytes.h"
#include "package/container.h"

namespace lb::package {

class CheckedFile {
 public:
  explicit CheckedFile(const char* path) {
    const std::unique_ptr<FILE, Close> file(platform::open_to_read(path));
    if (!file) fail_as_the_system_says();
    // A folder opens, and fails only when it is read.
    if (fgetc(file.get()) == EOF && ferror(file.get())) fail_as_the_system_says();
    const int64_t size = platform::size_of(file.get());
    if (size < 0) fail_as_the_system_says();
    if (uint64_t(size) > SIZE_MAX) fail(LB_OUT_OF_MEMORY, "it is larger than this machine's memory");
    take(size, [&](void* to, size_t count) {
      if (fread(to, 1, count, file.get()) == count) return;
      if (ferror(file.get())) fail_as_the_system_says();
      fail(LB_RUNTIME_ERROR, "it was truncated while it was read");
    });
  }

  CheckedFile(const char* bytes, size_t size) {
    take(size, [&](void* to, size_t count) { memcpy(to, bytes, count), bytes += count; });
  }

  Container container() const { return {data_.get(), size_}; }

 private:
  struct Close {
    void operator()(FILE* file) const { fclose(file); }
  };

  [[noreturn]] static void fail_as_the_system_says() { fail(LB_RUNTIME_ERROR, "%s", strerror(errno)); }

  // The header comes first, so that another kind of file is refused before it is read.
  template <class Read>
  void take(size_t size, const Read& read) {
    Header header{};
    read(&header, size < sizeof header ? size : sizeof header);
    check_header(header, size);
    if (!(data_ = allocate_bytes(size_ = size))) fail(LB_OUT_OF_MEMORY, "cannot allocate %zu bytes", size);
    memcpy(data_.get(), &header, sizeof header);
    read(data_.get() + sizeof header, size - sizeof header);
    check_contents(data_.get(), size);
  }

  Bytes data_;
  size_t size_ = 0;
};

}  // namespace lb::package
