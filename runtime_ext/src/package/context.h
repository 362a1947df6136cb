// The state of one stream of calls. Any number of contexts share a package's code and weights.
#pragma once

#include <atomic>

#include "latebind/program/lock.h"
#include "package/bytes.h"
#include "package/undo_log.h"
#include "package/weights.h"

namespace lb::package {

// One whose sizes vary has two blocks, so that a call can prepare its next value and still fail.
class StateTensor {
 public:
  explicit StateTensor(const InitialState& initial) : initial_(initial) {
    now_.reserve(initial.contents.size);
    reset();
  }

  // It cannot fail: every block has room for the first value.
  void reset() {
    if (initial_.contents.size) memcpy(now_.bytes.get(), initial_.contents.data, initial_.contents.size);
    now_.take_layout(initial_.layout);
  }

  const lb_value& value() const { return now_.value; }
  size_t size() const { return initial_.is_resizable() ? byte_count(now_.value) : initial_.contents.size; }

  void prepare(const lb_value& next) {
    const size_t bytes = greater(byte_count(next), initial_.contents.size);
    if (!next_.bytes || bytes > next_.capacity) next_.reserve(bytes + bytes / 2);
    next_.take_layout(next);
    copy_elements(next_.value, next);
  }

  void commit() { std::swap(now_, next_); }

 private:
  struct Block {
    Bytes bytes;
    size_t capacity = 0;
    lb_value value{};

    void reserve(size_t count) {
      Bytes larger = allocate_bytes(count);
      if (!larger) fail(LB_OUT_OF_MEMORY, "cannot allocate %zu bytes for the model's state", count);
      bytes = std::move(larger), capacity = count;
    }

    void take_layout(const lb_value& like) {
      value = like, value.data = bytes.get(), value.offset = 0, value.is_whole = true;
      set_contiguous_strides(value);
    }
  };

  InitialState initial_;
  Block now_, next_;
};

struct Context {
  explicit Context(const std::vector<InitialState>& initial) : state(initial.begin(), initial.end()) {}

  // Waits for a running call to end.
  void reset() {
    const Lock lock(turn);
    for (StateTensor& tensor : state) tensor.reset();
  }

  // Stops the calls that have started, each at the next step of a loop.
  void cancel() { ++cancellations; }

  // For a host's `find_symbol`.
  void* find_symbol(const char* name) {
    return strcmp(name, "lb_undo_log") == 0 ? static_cast<lb_undo_log*>(&undo_log) : nullptr;
  }

  std::vector<StateTensor> state;
  Mutex turn;  // held by a call that uses the state
  UndoLog undo_log;
  std::atomic<uint32_t> cancellations{0};
};

// Made when a call starts. A host's "lb_poll" asks it.
class Cancellation {
 public:
  explicit Cancellation(const Context& context) : context_(context), earlier_(context.cancellations) {}

  lb_status poll() {
    has_stopped_call_ = context_.cancellations.load(std::memory_order_relaxed) != earlier_;
    return has_stopped_call_ ? LB_RUNTIME_ERROR : LB_OK;
  }

  bool has_stopped_call() const { return has_stopped_call_; }

 private:
  const Context& context_;
  const uint32_t earlier_;
  bool has_stopped_call_ = false;
};

}  // namespace lb::package
