// A program with its weights and state, which any host can call on the model's own inputs.
#pragma once

#include <optional>

#include "latebind/lock.h"
#include "package/weights.h"

namespace lb::package {

class Instance {
 public:
  Instance(const lb_program& program, Signature described, std::vector<Weight> weights)
      : signature(std::move(described)), program_(program), weights_(std::move(weights)) {
    if (program.abi_version != LB_ABI_VERSION || size_t(program.input_count) != signature.argument_count ||
        size_t(program.output_count) != signature.outputs.size())
      fail(LB_RUNTIME_ERROR, "its code does not match its signature");
    for (const Weight& weight : weights_) has_state_ |= weight.is_state;
    caches_ = program.create();
  }
  Instance(const Instance&) = delete;
  ~Instance() { program_.destroy(caches_); }

  // `given` has passed `signature.check`. An output may alias an input, but never a weight.
  void run(lb_host* host, const lb_value* given, lb_value* outputs) {
    const Scratch<lb_value> arguments(host, signature.argument_count);
    for (const Weight& weight : weights_)
      arguments[weight.argument].data = weight.data, arguments[weight.argument].owner = this;
    for (size_t n = 0; n < signature.inputs.size(); ++n)
      arguments[signature.inputs[n].argument] =
          needs_copy(given[n]) ? contiguous_copy(host, given[n]) : given[n];

    run_program(host, arguments, outputs);

    for (size_t n = 0; n < signature.inputs.size(); ++n) {
      const lb_value& passed = arguments[signature.inputs[n].argument];
      if (!needs_copy(given[n])) continue;
      if (signature.inputs[n].is_mutated) copy_elements(given[n], passed);
      for (lb_value* output = outputs; output != outputs + program_.output_count; ++output)
        if (output->rank >= 0 && output->owner == passed.owner && output->is_whole) *output = given[n];
    }
  }

  const Signature signature;

 private:
  static bool needs_copy(const lb_value& value) {
    return value.rank >= 0 &&
           (!is_contiguous(value) || uintptr_t(value.data) & (kDtypes[value.dtype].size - 1));
  }

  void run_program(lb_host* host, const lb_value* arguments, lb_value* outputs) {
    std::optional<Lock> turn;
    if (has_state_) turn.emplace(state_mutex_);
    if (const lb_status status = program_.run(caches_, host, arguments, outputs))
      fail(status, "%s", host->message);
    for (lb_value* output = outputs; output != outputs + program_.output_count; ++output)
      if (output->rank >= 0 && output->owner == this) *output = contiguous_copy(host, *output);
  }

  const lb_program& program_;
  const std::vector<Weight> weights_;
  void* caches_;
  bool has_state_ = false;
  Mutex state_mutex_;
};

}  // namespace lb::package
