// The .lbp file: a header, a manifest and blobs. docs/packages.md specifies it.
#pragma once

#include <stddef.h>

#include "package/json.h"

namespace lb::package {

constexpr char kMagic[] = "\x89LBP\r\n\x1a\n";
constexpr uint32_t kFormatVersion = 2;
constexpr size_t kAlignment = 64;

struct Header {
  char magic[8];
  uint32_t version;
  uint32_t checksum;  // of everything after it
  uint64_t file_size;
  uint64_t manifest_size;
};

// zlib's CRC-32, eight bytes at a time.
inline uint32_t crc32(const char* data, size_t size) {
  uint32_t tables[8][256];
  for (uint32_t byte = 0; byte < 256; ++byte) {
    uint32_t crc = byte;
    for (auto& table : tables) {
      for (int bit = 0; bit < 8; ++bit) crc = crc >> 1 ^ (crc & 1 ? 0xEDB88320 : 0);
      table[byte] = crc;
    }
  }
  uint32_t crc = ~0u;
  for (uint64_t word; size >= 8; data += 8, size -= 8) {
    memcpy(&word, data, 8);
    word ^= crc, crc = 0;
#pragma GCC unroll 8
    for (int n = 0; n < 8; ++n) crc ^= tables[7 - n][u8(word >> 8 * n)];
  }
  for (; size; ++data, --size) crc = crc >> 8 ^ tables[0][u8(crc ^ *data)];
  return ~crc;
}

// Fails unless the first bytes of a file of this size begin a whole package that this code can read.
inline void check_header(const Header& header, size_t size) {
  if (!size || memcmp(header.magic, kMagic, lesser(size, sizeof header.magic)))
    fail(LB_RUNTIME_ERROR, "it is not a latebind package");
  if (size < sizeof header) fail(LB_RUNTIME_ERROR, "it is truncated, to %zu bytes", size);
  if (header.version > kFormatVersion)
    fail(LB_RUNTIME_ERROR, "it has format version %u, newer than the %u that this latebind reads",
         header.version, kFormatVersion);
  if (header.version == 0) fail(LB_RUNTIME_ERROR, "it is damaged: its format version is 0");
  if (header.file_size != size)
    fail(LB_RUNTIME_ERROR, "it is truncated or damaged: it has %zu bytes, not %llu", size,
         (unsigned long long)header.file_size);
}

inline void check_contents(const char* file, size_t size) {
  constexpr size_t kStart = offsetof(Header, file_size);
  if (reinterpret_cast<const Header*>(file)->checksum != crc32(file + kStart, size - kStart))
    fail(LB_RUNTIME_ERROR, "it is damaged or was altered: its checksum does not match");
}

struct Blob {
  char* data;
  size_t size;
};

// A file that passed the checks above, in aligned memory that outlives this.
class Container {
 public:
  Container(char* file, size_t size) {
    const size_t manifest_size = reinterpret_cast<const Header*>(file)->manifest_size;
    const size_t start = (sizeof(Header) + manifest_size + kAlignment - 1) / kAlignment * kAlignment;
    if (manifest_size > size || start + kAlignment > size) malformed("it is longer than the file");
    manifest_ = Json::parse({file + sizeof(Header), manifest_size});
    blobs_ = {file + start, size - start - kAlignment};  // Kernels may read into the file's last bytes.
  }

  const Json& manifest() const { return manifest_; }
  const Json& operator[](const char* key) const { return manifest_[key]; }

  // The manifest itself describes the first.
  std::vector<const Json*> methods() const {
    std::vector<const Json*> described{&manifest_};
    if (const Json* others = manifest_.find("methods"))
      for (const Json& other : others->items()) described.push_back(&other);
    return described;
  }

  Blob blob(const Json& place) const {
    const size_t offset = place["offset"].index(blobs_.size + 1);
    if (offset % kAlignment) malformed("a blob is not aligned");
    return {blobs_.data + offset, place["size"].index(blobs_.size - offset + 1)};
  }

 private:
  Json manifest_;
  Blob blobs_;
};

inline std::string method_name(const Json& described) {
  const Json* name = described.find("name");
  return name ? name->string() : "forward";
}

}  // namespace lb::package
