// The old contents of the state that a call has overwritten so far.
#pragma once

#include <stdlib.h>

#include "latebind/kernels/undo.h"

namespace lb::package {

// It keeps its memory between calls, so that a repeated call allocates nothing.
class UndoLog : public lb_undo_log {
 public:
  UndoLog() {
    save = [](lb_undo_log* log, void* data, size_t bytes) { return static_cast<UndoLog*>(log)->add({data, bytes}); };
  }
  UndoLog(const UndoLog&) = delete;
  ~UndoLog() { free(bytes_); }

  void commit() { size_ = 0; }

  // Newest first, so that what was saved twice ends as it was at first.
  void roll_back() {
    while (size_) {
      Place place;
      memcpy(&place, bytes_ + (size_ -= sizeof place), sizeof place);
      memcpy(place.data, bytes_ + (size_ -= place.size), place.size);
    }
  }

 private:
  // Follows the bytes that came from it.
  struct Place {
    void* data;
    size_t size;
  };

  bool add(Place place) {
    const size_t end = size_ + place.size + sizeof place;
    if (end > capacity_) {
      void* larger = realloc(bytes_, end + size_);
      if (!larger) return false;
      bytes_ = static_cast<char*>(larger), capacity_ = end + size_;
    }
    memcpy(bytes_ + size_, place.data, place.size);
    memcpy(bytes_ + size_ + place.size, &place, sizeof place);
    size_ = end;
    return true;
  }

  char* bytes_ = nullptr;
  size_t size_ = 0, capacity_ = 0;
};

}  // namespace lb::package
