// Defines the functions of latebind/package.h: the host for programs that have no Python. One file includes it.
#pragma once

#include <algorithm>

#include "latebind/package.h"
#include "latebind/program/own_generator.h"
#include "latebind/program/scratch_pool.h"
#include "package/checked_file.h"
#include "package/package.h"
#include "package/thread_pool.h"

using namespace lb;
using namespace lb::package;

static_assert(LBP_MAX_RANK == LB_MAX_RANK && int(LBP_COMPLEX128) == LB_COMPLEX128 && LBP_DYNAMIC == -1);

struct lbp_context {
  lbp_context(lbp_package& parent, Package& loaded) : owner(parent), package(loaded), state(loaded.initial_state()) {}

  lbp_package& owner;
  Package& package;
  Context state;
  OwnGenerator generator;
};

namespace {

thread_local ScratchPool pool;
thread_local char last_error[2 * LB_MESSAGE_SIZE];

// Owns every tensor of a call.
struct Results : lbp_results {
  ~Results() {
    for (void* block : blocks) pool.release(block);
  }
  std::vector<void*> blocks;
  std::vector<lbp_tensor> described;
};

struct Call : lb_host {
  Call(lbp_context& running, int32_t thread_count, Results& owner)
      : context(running), cancellation(running.state), results(owner) {
    threads = thread_count;
    parallel = [](lb_host* host, int32_t count, ThreadPool::Task task, void* closure) {
      ThreadPool::run(host->threads, count, task, closure);
    };
    allocate_scratch = [](lb_host*, size_t bytes) { return pool.allocate(bytes); };
    free_scratch = [](lb_host*, void* block) { pool.release(block); };
    allocate_tensor = [](lb_host* host, lb_value* tensor) {
      return static_cast<Call*>(host)->allocate(*tensor);
    };
    release_tensor = [](lb_host* host, void* block) { static_cast<Call*>(host)->release(block); };
    fallback = nullptr;
    find_symbol = [](lb_host* host, const char* name) {
      if (strcmp(name, "lb_poll") == 0) return reinterpret_cast<void*>(poll);
      if (strcmp(name, "lb_lend_generator") == 0) return reinterpret_cast<void*>(lend_generator);
      lbp_context& context = static_cast<Call*>(host)->context;
      return context.package.find_symbol(context.state, name);
    };
  }

  static lb_status poll(lb_host* host) { return static_cast<Call*>(host)->cancellation.poll(); }

  static lb_status lend_generator(lb_host* host, void (*draw)(lb_generator*, const void*), const void* closure) {
    return static_cast<Call*>(host)->context.generator.lend(draw, closure);
  }

  lb_status allocate(lb_value& tensor) {
    if (uint64_t(byte_count(tensor)) > SIZE_MAX) return LB_OUT_OF_MEMORY;
    try {
      results.blocks.push_back(nullptr);
    } catch (const std::bad_alloc&) {
      return LB_OUT_OF_MEMORY;
    }
    tensor.offset = 0, tensor.is_whole = true;
    if ((tensor.data = tensor.owner = results.blocks.back() = pool.allocate(byte_count(tensor))))
      return LB_OK;
    results.blocks.pop_back();
    return LB_OUT_OF_MEMORY;
  }

  void release(void* block) {
    results.blocks.erase(std::find(results.blocks.begin(), results.blocks.end(), block));
    pool.release(block);
  }

  lbp_context& context;
  Cancellation cancellation;
  Results& results;
};

char caller;  // its address is the owner of every input

void to_value(const lbp_tensor& tensor, const Input& input, lb_value& value) {
  value.data = tensor.data, value.owner = &caller, value.offset = 0, value.is_whole = true;
  value.dtype = tensor.dtype, value.rank = tensor.rank;
  if (tensor.rank < 0 || tensor.rank > LBP_MAX_RANK)
    fail(LB_VALUE_ERROR, "argument '%s': expected rank %d, but got rank %d", input.name.c_str(),
         int(greater(input.rank(), 0)), tensor.rank);
  std::copy_n(tensor.sizes, tensor.rank, value.sizes);
  if (tensor.strides) std::copy_n(tensor.strides, tensor.rank, value.strides);
  else set_contiguous_strides(value);
  if (input.is_integer) read_integer(input, value);
}

lbp_tensor to_tensor(lb_host* host, lb_value value) {
  // A number is copied like a borrowed tensor. On these little-endian machines a bool is its first byte.
  if (value.rank < 0) value.rank = 0, value.data = &value.integer, value.owner = &caller;
  if (value.owner == &caller || !is_contiguous(value)) value = contiguous_copy(host, value);
  lbp_tensor tensor{value.data, value.dtype, value.rank, {}, nullptr};
  std::copy_n(value.sizes, value.rank, tensor.sizes);
  return tensor;
}

// Turns an exception into the last error. `failure` is read afterwards, so `body` may change it.
template <class Body>
lbp_status guarded(const lbp_status& failure, const Body& body) {
  try {
    body();
    return LBP_OK;
  } catch (const Error& error) {
    snprintf(last_error, sizeof last_error, "%s", error.message);
    return error.status == LB_OUT_OF_MEMORY ? LBP_OUT_OF_MEMORY : failure;
  } catch (const std::bad_alloc&) {
    snprintf(last_error, sizeof last_error, "out of memory");
    return LBP_OUT_OF_MEMORY;
  }
}

}  // namespace

namespace lb::package {

struct Description : lbp_signature {
  Description(const Signature& signature, const std::string& level) {
    for (const Input& input : signature.inputs) {
      taken.push_back({input.name.c_str(), input.dtype, int32_t(greater(input.rank(), 0)), {}, input.is_mutated});
      for (int dim = 0; dim < input.rank(); ++dim)
        taken.back().sizes[dim] = input.extents[dim].is_static() ? input.extents[dim].offset : LBP_DYNAMIC;
    }
    for (const Output& output : signature.outputs) {
      given.push_back({output.name.c_str(), output.dtype, int32_t(output.sizes.size()), {}, 0});
      std::copy(output.sizes.begin(), output.sizes.end(), given.back().sizes);
    }
    input_count = int32_t(taken.size()), inputs = taken.data();
    output_count = int32_t(given.size()), outputs = given.data();
    cpu_level = level.c_str();
  }

  std::vector<lbp_parameter> taken, given;
};

}  // namespace lb::package

struct lbp_package {
  lbp_package(CheckedFile checked, int32_t thread_count)
      : file(std::move(checked)),
        loaded(file.container()),
        own(*this, loaded),
        threads(thread_count > 0 ? thread_count : platform::processor_count()) {
    for (size_t n = 0; n < loaded.names().size(); ++n)
      described.push_back(std::make_unique<Description>(loaded.method(n).signature, loaded.level()));
  }

  // The first for a null name, and the number of methods for an unknown one.
  size_t index_of(const char* method) const {
    const std::vector<std::string>& names = loaded.names();
    return method ? std::find(names.begin(), names.end(), method) - names.begin() : 0;
  }

  CheckedFile file;
  Package loaded;
  lbp_context own;
  int32_t threads;
  std::vector<std::unique_ptr<Description>> described;
};

int32_t lbp_api_version(void) { return LBP_API_VERSION; }

lbp_status lbp_load(const char* path, int32_t threads, lbp_package** package) {
  if (package) *package = nullptr;
  return guarded(LBP_BAD_PACKAGE, [&] {
    if (!path || !package) fail(LB_VALUE_ERROR, "lbp_load got a null pointer");
    try {
      *package = new lbp_package(CheckedFile(path), threads);
    } catch (const Error& error) {
      fail(error.status, "cannot load %.600s: %s", path, error.message);
    }
  });
}

lbp_status lbp_load_memory(const void* bytes, size_t size, int32_t threads, lbp_package** package) {
  if (package) *package = nullptr;
  return guarded(LBP_BAD_PACKAGE, [&] {
    if (!bytes || !package) fail(LB_VALUE_ERROR, "lbp_load_memory got a null pointer");
    try {
      *package = new lbp_package(CheckedFile(static_cast<const char*>(bytes), size), threads);
    } catch (const Error& error) {
      fail(error.status, "cannot load these bytes: %s", error.message);
    }
  });
}

const char* lbp_method_name(const lbp_package* package, int32_t index) {
  const bool exists = package && index >= 0 && size_t(index) < package->described.size();
  return exists ? package->loaded.names()[index].c_str() : nullptr;
}

const lbp_signature* lbp_describe_method(const lbp_package* package, const char* method) {
  if (!package) return nullptr;
  const size_t index = package->index_of(method);
  return index < package->described.size() ? package->described[index].get() : nullptr;
}

const lbp_signature* lbp_describe(const lbp_package* package) { return lbp_describe_method(package, nullptr); }

lbp_context* lbp_own_context(lbp_package* package) { return package ? &package->own : nullptr; }

lbp_status lbp_new_context(lbp_package* package, lbp_context** context) {
  if (context) *context = nullptr;
  return guarded(LBP_BAD_INPUT, [&] {
    if (!package || !context) fail(LB_VALUE_ERROR, "lbp_new_context got a null pointer");
    *context = new lbp_context(*package, package->loaded);
  });
}

lbp_status lbp_call(lbp_context* context, const char* name, const lbp_tensor* inputs, int32_t input_count,
                    lbp_results** results) {
  if (results) *results = nullptr;
  lbp_status failure = LBP_BAD_INPUT;
  return guarded(failure, [&] {
    if (!context || !results || (input_count && !inputs)) fail(LB_VALUE_ERROR, "the call got a null pointer");
    lbp_package& package = context->owner;
    const size_t index = package.index_of(name);
    if (index == package.described.size()) fail(LB_VALUE_ERROR, "the package has no method '%.200s'", name);
    const lbp_signature& counts = *package.described[index];
    if (input_count != counts.input_count)
      fail(LB_VALUE_ERROR, "expected %d inputs, but got %d", counts.input_count, input_count);

    Method& method = package.loaded.method(index);
    auto made = std::make_unique<Results>();
    Call call(*context, package.threads, *made);
    const Scratch<lb_value> given(&call, input_count), outputs(&call, counts.output_count);
    for (int32_t n = 0; n < input_count; ++n) to_value(inputs[n], method.signature.inputs[n], given[n]);
    method.signature.check(given);

    made->described.reserve(counts.output_count);
    failure = LBP_FAILED;
    try {
      method.run(context->state, &call, given, outputs, [&] {
        for (int32_t n = 0; n < counts.output_count; ++n) made->described.push_back(to_tensor(&call, outputs[n]));
      });
    } catch (const Error&) {
      if (call.cancellation.has_stopped_call()) failure = LBP_CANCELLED;
      throw;
    }
    made->count = counts.output_count, made->tensors = made->described.data();
    *results = made.release();
  });
}

lbp_status lbp_run(lbp_package* package, const lbp_tensor* inputs, int32_t input_count,
                   lbp_results** results) {
  return lbp_call(lbp_own_context(package), nullptr, inputs, input_count, results);
}

void lbp_reset(lbp_context* context) {
  if (context) context->state.reset(), context->generator.reset();
}

void lbp_cancel(lbp_context* context) {
  if (context) context->state.cancel();
}

void lbp_free_context(lbp_context* context) {
  if (context && context != &context->owner.own) delete context;
}

void lbp_free_results(lbp_results* results) { delete static_cast<Results*>(results); }

void lbp_free(lbp_package* package) { delete package; }

const char* lbp_last_error(void) { return last_error; }
