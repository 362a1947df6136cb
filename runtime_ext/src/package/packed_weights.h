// The packed copies of a package's weights. A weight that is only ever read through them gives its memory back.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <map>

#include "latebind/kernels/products/shared_panels.h"
#include "latebind/program/lock.h"
#include "package/bytes.h"
#include "package/container.h"

namespace lb::package {

class PackedWeights : public lb_shared_panels {
 public:
  PackedWeights() {
    get = [](lb_shared_panels* self, const lb_panel_layout* layout, lb_packer packer) {
      return static_cast<PackedWeights*>(self)->find_or_pack(*layout, packer);
    };
    keeps_original = [](lb_shared_panels* self, const void* data) {
      const Original* original = static_cast<PackedWeights*>(self)->holding(data);
      return original && !original->packings;
    };
  }
  PackedWeights(const PackedWeights&) = delete;

  // The weights of one method. They lie in private memory, and not in a mapping of the file.
  void add(const Json& weights, const Container& file) {
    for (const Json& weight : weights.items()) {
      const Blob blob = file.blob(weight["data"]);
      const Json* packings = weight.find("packings");
      if (blob.size && !weight["state"].boolean())
        originals_.try_emplace(blob.data, Original{blob, packings ? packings->index(INT32_MAX) : 0, {}});
    }
  }

 private:
  struct Copy {
    lb_panel_layout layout;
    int32_t format;
    Bytes panels;
  };

  struct Original {
    Blob blob;
    size_t packings;  // Once it has this many copies, nothing reads it. 0 if something always may.
    std::vector<Copy> copies;
    bool is_pinned = false;
  };

  Original* holding(const void* data) {
    const char* const address = static_cast<const char*>(data);
    auto found = originals_.upper_bound(address);
    if (found == originals_.begin()) return nullptr;
    Original& original = (--found)->second;
    return address < original.blob.data + original.blob.size ? &original : nullptr;
  }

  lb_panels find_or_pack(const lb_panel_layout& layout, lb_packer packer) {
    Original* const original = holding(layout.data);
    if (!original) return {};
    const Lock lock(mutex_);
    for (const Copy& copy : original->copies)
      if (memcmp(&copy.layout, &layout, sizeof layout) == 0) return {copy.panels.get(), copy.format};
    int32_t format = 0;
    Bytes panels = allocate_bytes(packer.measure(packer.closure, &format));
    if (!panels) return keep(*original);
    packer.fill(packer.closure, format, panels.get());
    try {
      original->copies.push_back({layout, format, std::move(panels)});
    } catch (const std::bad_alloc&) {
      return keep(*original);
    }
    if (original->copies.size() == original->packings && !original->is_pinned) release(original->blob);
    return {original->copies.back().panels.get(), format};
  }

  // The caller will pack the original by itself, outside the lock.
  static lb_panels keep(Original& original) {
    original.is_pinned = true;
    return {};
  }

  // The pages that it shares with its neighbours stay.
  static void release(Blob blob) {
    const uintptr_t page = sysconf(_SC_PAGESIZE), start = uintptr_t(blob.data);
    const uintptr_t first = (start + page - 1) / page * page, end = (start + blob.size) / page * page;
    if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_DONTNEED);
  }

  std::map<const char*, Original> originals_;  // fixed once the package is loaded
  Mutex mutex_;
};

}  // namespace lb::package
