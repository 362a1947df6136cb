// One loaded method of a .pte: the host that runs a program on ExecuTorch's values and threads.
#pragma once

#include <executorch/runtime/core/evalue.h>
#include <executorch/runtime/core/exec_aten/util/tensor_util.h>

#include <algorithm>
#include <optional>

#include "executorch/loaded_model.h"
#include "executorch/threads.h"
#include "package/saved_generator.h"

namespace lb::delegate {

using executorch::aten::ScalarType;
using executorch::aten::SizesType;
using executorch::aten::Tensor;
using executorch::runtime::EValue;
using executorch::runtime::resize_tensor;

// By lb_dtype.
inline constexpr ScalarType kScalarTypes[LB_OPAQUE] = {
    ScalarType::Bool,  ScalarType::Byte,   ScalarType::Char,         ScalarType::Short,
    ScalarType::Int,   ScalarType::Long,   ScalarType::Half,         ScalarType::BFloat16,
    ScalarType::Float, ScalarType::Double, ScalarType::ComplexFloat, ScalarType::ComplexDouble};

// What ExecuTorch holds for a method.
struct Handle {
  virtual ~Handle() = default;
  // `arguments` are the inputs, then the outputs.
  virtual void run(executorch::runtime::Span<EValue*> arguments) = 0;
};

// The method `reset` or `cancel`.
class Control : public Handle {
 public:
  Control(std::shared_ptr<LoadedContext> loaded, void (package::Context::*action)())
      : loaded_(std::move(loaded)), action_(action) {}

  void run(executorch::runtime::Span<EValue*>) override { (loaded_->context.*action_)(); }

 private:
  const std::shared_ptr<LoadedContext> loaded_;
  void (package::Context::*const action_)();
};

// Like a method, it serves one call at a time.
class Session : public Handle, lb_host {
 public:
  Session(std::shared_ptr<LoadedContext> loaded, LoadedMethod& method)
      : lb_host{},
        loaded_(std::move(loaded)),
        context_(loaded_->context),
        model_(method.model),
        method_(method.method),
        capacities_(method.capacities),
        values_(method_.signature.inputs.size() + method_.signature.outputs.size()) {
    set_callbacks();
  }

  void run(executorch::runtime::Span<EValue*> arguments) override {
    cancellation_.emplace(context_);
    if (arguments.size() != values_.size())
      fail(LB_VALUE_ERROR, "expected %zu inputs and outputs, but got %zu", values_.size(), arguments.size());
    const package::Signature& signature = method_.signature;
    const size_t count = signature.inputs.size();
    for (size_t n = 0; n < count; ++n) read_input(*arguments[n], signature.inputs[n], values_[n]);
    signature.check(values_.data());

    struct Ending {
      Arena& arena;
      bool succeeded;
      ~Ending() { arena.end_call(succeeded); }
    } ending{arena_, false};
    threads = thread_count();
    method_.run(context_, this, values_.data(), values_.data() + count, [&] {
      for (size_t n = 0; n < signature.outputs.size(); ++n)
        write_output(values_[count + n], signature.outputs[n], capacities_[n], *arguments[count + n]);
    });
    ending.succeeded = true;
  }

 private:
  static Session& self(lb_host* host) { return *static_cast<Session*>(host); }

  void set_callbacks() {
    parallel = run_in_parallel;
    allocate_scratch = [](lb_host* host, size_t bytes) { return self(host).arena_.allocate(bytes); };
    free_scratch = release_tensor = [](lb_host* host, void* block) { self(host).arena_.release(block); };
    allocate_tensor = [](lb_host* host, lb_value* tensor) {
      tensor->offset = 0, tensor->is_whole = true;
      tensor->data = tensor->owner = self(host).arena_.allocate(package::byte_count(*tensor));
      return tensor->data ? LB_OK : LB_OUT_OF_MEMORY;
    };
    find_symbol = [](lb_host* host, const char* name) -> void* {
      if (strcmp(name, "lb_lend_generator") == 0)
        return self(host).model_.this_thread()->generator ? reinterpret_cast<void*>(lend_generator) : nullptr;
      if (strcmp(name, "lb_poll") == 0) return reinterpret_cast<void*>(poll);
      if (void* own = self(host).context_.find_symbol(name)) return own;
      return self(host).symbol_of_model(name);
    };
  }

  void* symbol_of_model(const char* name) const {
    const lb_symbol* symbol = model_.symbols;
    while (symbol->name && strcmp(symbol->name, name)) ++symbol;
    return reinterpret_cast<void*>(symbol->address);
  }

  static lb_status poll(lb_host* host) {
    if (const lb_status status = self(host).cancellation_->poll()) return status;
    return self(host).poll_python_ ? self(host).poll_python_(host) : LB_OK;
  }

  static lb_status lend_generator(lb_host* host, void (*draw)(lb_generator*, const void*), const void* closure) {
    const lb_thread& thread = *self(host).model_.this_thread();
    if (thread.generator_size != sizeof(package::SavedGenerator)) return LB_RUNTIME_ERROR;
    auto& saved = *static_cast<package::SavedGenerator*>(thread.generator);
    lb_generator generator = package::unpacked(saved);
    draw(&generator, closure);
    package::pack(generator, saved);
    return LB_OK;
  }

  static void read_input(EValue& given, const package::Input& input, lb_value& value) {
    if (!given.isTensor() || given.toTensor().dim() > LB_MAX_RANK)
      fail(LB_VALUE_ERROR, "argument '%s': expected a tensor", input.name.c_str());
    const Tensor& tensor = given.toTensor();
    value.data = tensor.mutable_data_ptr(), value.owner = &given, value.offset = 0, value.is_whole = true;
    value.dtype = std::find(kScalarTypes, kScalarTypes + LB_OPAQUE, tensor.scalar_type()) - kScalarTypes;
    value.rank = int32_t(tensor.dim());
    std::copy_n(tensor.sizes().begin(), value.rank, value.sizes);
    package::set_contiguous_strides(value);
    if (input.is_integer) package::read_integer(input, value);
  }

  void write_output(const lb_value& value, const package::Output& output, i64 capacity, EValue& result) {
    if (value.rank < 0) {
      result = value.dtype == LB_FLOAT64 ? EValue(value.real)
               : value.dtype == LB_BOOL  ? EValue(value.integer != 0)
                                         : EValue(value.integer);
      return;
    }
    check_capacity(value, output, capacity);
    SizesType sizes[LB_MAX_RANK];
    std::copy_n(value.sizes, value.rank, sizes);
    if (!result.isTensor() || result.toTensor().scalar_type() != kScalarTypes[value.dtype] ||
        resize_tensor(result.toTensor(), {sizes, size_t(value.rank)}) != executorch::runtime::Error::Ok ||
        (result.toTensor().numel() && !result.toTensor().const_data_ptr()))
      fail(LB_RUNTIME_ERROR, "the .pte has no memory that fits '%s'", output.name.c_str());
    lb_value planned = value;
    planned.data = result.toTensor().mutable_data_ptr();
    package::set_contiguous_strides(planned);
    package::copy_elements(planned, value);
  }

  // A capacity limits the product of the sizes that vary.
  static void check_capacity(const lb_value& value, const package::Output& output, i64 capacity) {
    const char* name = output.name.c_str();
    i64 rows = package::byte_count(value) ? 1 : 0;
    for (int dim = 0; dim < value.rank; ++dim) {
      if (value.sizes[dim] > INT32_MAX)
        fail(LB_RUNTIME_ERROR, "'%s' has a size of %lld, which ExecuTorch cannot hold", name,
             (long long)value.sizes[dim]);
      if (output.sizes[dim] < 0) rows *= value.sizes[dim];
    }
    if (rows > capacity)
      fail(LB_RUNTIME_ERROR,
           "'%s' needs a capacity of %lld, but has %lld.\n"
           "Convert the model with a larger one: latebind.to_executorch(..., capacity={\"%s\": ...}).",
           name, (long long)rows, (long long)capacity, name);
  }

  const std::shared_ptr<LoadedContext> loaded_;
  package::Context& context_;
  const lb_model& model_;
  package::Method& method_;
  const std::vector<i64>& capacities_;
  std::vector<lb_value> values_;  // a call's inputs, then its outputs
  decltype(&poll) const poll_python_ = reinterpret_cast<decltype(&poll)>(symbol_of_model("lb_poll"));
  std::optional<package::Cancellation> cancellation_;
  Arena arena_;
};

}  // namespace lb::delegate
