// What a program's host code uses: its memory, its arguments and results, and its entry point.
#pragma once

#include <initializer_list>

#include "latebind/program/core.h"

// A long file may be compiled LB_PARTS times, each time with another LB_PART, and the objects linked.
#ifndef LB_PARTS
#define LB_PARTS 1
#define LB_PART 0
#endif
#define LB_BUILDS(part) ((part) % LB_PARTS == LB_PART)

#ifdef __clang__
#define LB_QUICK_TO_COMPILE
#else
#define LB_QUICK_TO_COMPILE __attribute__((optimize("Og", "wrapv")))
#endif

namespace lb {

using Sizes = std::initializer_list<i64>;

// An element that is only ever moved.
template <int kBytes>
struct Opaque {
  char bytes[kBytes];
};

// Python's floor division of sizes. A zero divisor gives 0.
LB_INLINE constexpr i64 size_div(i64 a, i64 b) {
  if (b == 0 || b == -1) return a * b;
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

inline lb_value number(lb_dtype dtype, i64 integer) {
  lb_value value;
  value.dtype = dtype, value.rank = -1, value.integer = integer;
  return value;
}

inline lb_value number(lb_dtype dtype, f64 real) {
  lb_value value;
  value.dtype = dtype, value.rank = -1, value.real = real;
  return value;
}

// Fails unless a tensor that the program did not make has the layout that it was compiled for.
__attribute__((noinline)) inline void expect_layout(const lb_value& tensor, Sizes sizes, Sizes strides,
                                                    const char* what) {
  if (size_t(tensor.rank) != sizes.size())
    fail(LB_RUNTIME_ERROR, "rank %d, not %zu as traced, for %s", tensor.rank, sizes.size(), what);
  bool is_empty = false;
  for (int dim = 0; dim < tensor.rank; ++dim) {
    is_empty |= tensor.sizes[dim] == 0;
    if (tensor.sizes[dim] != sizes.begin()[dim])
      fail(LB_RUNTIME_ERROR, "size %lld in dimension %d, not %lld as traced, for %s",
           (long long)tensor.sizes[dim], dim, (long long)sizes.begin()[dim], what);
  }
  for (int dim = 0; dim < tensor.rank && !is_empty; ++dim)
    if (tensor.sizes[dim] > 1 && tensor.strides[dim] != strides.begin()[dim])
      fail(LB_RUNTIME_ERROR, "stride %lld in dimension %d, not %lld as traced, for %s",
           (long long)tensor.strides[dim], dim, (long long)strides.begin()[dim], what);
}

// The blocks of memory of one call, by number. Whatever is left when the call ends, or fails, is freed.
class Memory {
 public:
  struct Slot {
    void* data;
    void* owner;  // null for scratch
    bool borrowed;
    i64 capacity;  // in bytes, if the program allocated it
  };

  Memory(lb_host* host, Slot* slots, int count) : host_(host), slots_(slots), count_(count) {}
  Memory(const Memory&) = delete;
  ~Memory() {
    for (int slot = 0; slot < count_; ++slot)
      if (!slots_[slot].owner) free(slot);
  }

  template <class T>
  T* at(int slot) const { return static_cast<T*>(slots_[slot].data); }

  template <class T>
  T* borrow(int slot, const lb_value& input) {
    slots_[slot] = {input.data, input.owner, true, 0};
    return at<T>(slot);
  }

  template <class T>
  T* adopt(int slot, const lb_value& tensor) {
    slots_[slot] = {tensor.data, tensor.owner, false, 0};
    return at<T>(slot);
  }

  template <class T>
  T* scratch(int slot, Sizes sizes) { return static_cast<T*>(allocate_scratch(slot, sizeof(T), sizes)); }

  // Memory that the host can see as a tensor.
  template <class T>
  T* tensor(int slot, lb_dtype dtype, Sizes sizes, Sizes strides) {
    return static_cast<T*>(allocate_tensor(slot, dtype, sizeof(T), sizes, strides));
  }

  // A block that starts with the elements of slot `from`, which it may take. Its room doubles when it runs out.
  // `dtype` is given if the host has to see it as a tensor.
  template <class T>
  T* extend(int slot, int from, Sizes old_sizes, Sizes sizes, int dtype = -1) {
    const i64 bytes = bytes_for(sizeof(T), sizes);
    if (bytes && bytes <= slots_[from].capacity && (dtype < 0 || slots_[from].owner)) {
      slots_[slot] = take(from);
      return at<T>(slot);
    }
    const i64 room = bytes_for(2, {bytes}) / i64(sizeof(T));
    T* const data = dtype < 0 ? scratch<T>(slot, {room}) : tensor<T>(slot, lb_dtype(dtype), {room}, {1});
    if (const i64 kept = bytes_for(sizeof(T), old_sizes)) memcpy(data, slots_[from].data, kept);
    return data;
  }

  __attribute__((noinline)) void free(int slot) {
    const Slot block = take(slot);
    if (block.borrowed) return;
    if (block.owner) host_->release_tensor(host_, block.owner);
    else if (block.data) host_->free_scratch(host_, block.data);
  }

  // Hands a region's results on. A slot may be in both lists.
  __attribute__((noinline)) void move(std::initializer_list<int> to, std::initializer_list<int> from) {
    Slot* moving = static_cast<Slot*>(__builtin_alloca(sizeof(Slot) * from.size()));
    for (size_t n = 0; n < from.size(); ++n) moving[n] = take(from.begin()[n]);
    for (size_t n = 0; n < from.size(); ++n) slots_[to.begin()[n]] = moving[n];
  }

  // In place of an offset: the slot's own tensor. A view that starts before it has a negative one.
  static constexpr i64 kWhole = INT64_MIN;

  // Describes a tensor in a slot to the host.
  __attribute__((noinline)) void describe(lb_value& value, int slot, const void* data, lb_dtype dtype,
                                          Sizes sizes, Sizes strides, i64 offset) const {
    set_layout(value, dtype, sizes, strides);
    value.data = const_cast<void*>(data), value.owner = slots_[slot].owner;
    value.is_whole = offset == kWhole, value.offset = value.is_whole ? 0 : offset;
  }

 private:
  Slot take(int slot) {
    const Slot block = slots_[slot];
    slots_[slot] = {};
    return block;
  }

  static void set_layout(lb_value& value, lb_dtype dtype, Sizes sizes, Sizes strides) {
    value.dtype = dtype, value.rank = int32_t(sizes.size());
    for (int dim = 0; dim < value.rank; ++dim)
      value.sizes[dim] = sizes.begin()[dim], value.strides[dim] = strides.begin()[dim];
  }

  static i64 bytes_for(i64 item_size, Sizes sizes) {
    i64 bytes = item_size;
    bool overflows = false;
    for (i64 size : sizes) {
      if (size == 0) return 0;
      overflows |= size < 0 || __builtin_mul_overflow(bytes, size, &bytes);
    }
    if (overflows) fail(LB_OUT_OF_MEMORY, "cannot allocate a tensor whose size in bytes overflows");
    return bytes;
  }

  __attribute__((noinline)) void* allocate_scratch(int slot, i64 item_size, Sizes sizes) {
    const i64 bytes = bytes_for(item_size, sizes);
    void* data = host_->allocate_scratch(host_, bytes);
    if (!data) fail(LB_OUT_OF_MEMORY, "cannot allocate %lld bytes", (long long)bytes);
    slots_[slot] = {data, nullptr, false, bytes};
    return data;
  }

  __attribute__((noinline)) void* allocate_tensor(int slot, lb_dtype dtype, i64 item_size, Sizes sizes,
                                                  Sizes strides) {
    const i64 bytes = bytes_for(item_size, sizes);
    lb_value value;
    set_layout(value, dtype, sizes, strides);
    if (const lb_status status = host_->allocate_tensor(host_, &value))
      fail(status, "cannot allocate %lld bytes", (long long)bytes);
    slots_[slot] = {value.data, value.owner, false, bytes};
    return value.data;
  }

  lb_host* host_;
  Slot* slots_;
  int count_;
};

// Lets the host stop a loop, which may never end by itself.
class Interrupts {
 public:
  explicit Interrupts(lb_host* host)
      : host_(host),
        poll_(reinterpret_cast<lb_poll*>(host->find_symbol ? host->find_symbol(host, "lb_poll") : nullptr)) {}

  void poll() const {
    if (const lb_status status = poll_ ? poll_(host_) : LB_OK) fail(status, "the call was interrupted");
  }

 private:
  lb_host* host_;
  lb_poll* poll_;
};

// Tells a host that is profiling which kernel runs.
class Profile {
 public:
  explicit Profile(lb_host* host)
      : mark_(reinterpret_cast<lb_mark*>(host->find_symbol ? host->find_symbol(host, "lb_mark") : nullptr)) {}
  Profile(const Profile&) = delete;
  ~Profile() { enter(nullptr, nullptr, nullptr); }

  LB_INLINE void enter(const char* kernel, const char* location, const char* module) const {
    if (__builtin_expect(mark_ != nullptr, 0)) mark_(kernel, location, module);
  }

 private:
  lb_mark* mark_;
};

inline void run_fallback(lb_host* host, int index, const lb_value* arguments, int argument_count,
                         lb_value* results, int result_count) {
  if (!host->fallback) fail(LB_RUNTIME_ERROR, "this program needs ATen, which its host does not have");
  if (const lb_status status = host->fallback(host, index, arguments, argument_count, results, result_count))
    fail(status, "an operator failed in ATen");
}

// The C ABI's view of a program. No exception crosses it.
template <class Instance, void (*Run)(Instance&, lb_host*, const lb_value*, lb_value*)>
constexpr lb_program program(int32_t input_count, int32_t output_count) {
  return {
      LB_ABI_VERSION, input_count, output_count,
      []() -> void* { return new Instance; },
      [](void* instance) { delete static_cast<Instance*>(instance); },
      [](void* instance, lb_host* host, const lb_value* inputs, lb_value* outputs) {
        try {
          Run(*static_cast<Instance*>(instance), host, inputs, outputs);
          return LB_OK;
        } catch (const Error& error) {
          memcpy(host->message, error.message, LB_MESSAGE_SIZE);
          return error.status;
        }
      }};
}

}  // namespace lb
