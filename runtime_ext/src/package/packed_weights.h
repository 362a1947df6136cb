// The packed copies of a package's weights. A weight that is only ever read through them gives its memory back.
#pragma once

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

  // A 32-bit pointer has padding after it.
  static bool are_equal(const lb_panel_layout& a, const lb_panel_layout& b) {
    constexpr size_t kStart = offsetof(lb_panel_layout, element_size);
    return a.data == b.data && memcmp(&a.element_size, &b.element_size, sizeof a - kStart) == 0;
  }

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
      if (are_equal(copy.layout, layout)) return {copy.panels.get(), copy.format};
    int32_t format = 0;
    Bytes panels = allocate_bytes(packer.measure(packer.closure, &format));
    if (!panels) return keep(*original);
    packer.fill(packer.closure, format, panels.get());
    try {
      original->copies.push_back({layout, format, std::move(panels)});
    } catch (const std::bad_alloc&) {
      return keep(*original);
    }
    if (original->copies.size() == original->packings && !original->is_pinned)
      platform::discard(original->blob.data, original->blob.size);
    return {original->copies.back().panels.get(), format};
  }

  // The caller will pack the original by itself, outside the lock.
  static lb_panels keep(Original& original) {
    original.is_pinned = true;
    return {};
  }

  std::map<const char*, Original> originals_;  // fixed once the package is loaded
  Mutex mutex_;
};

}  // namespace lb::package
