// A program with its weights and state, which any host can call on the model's own inputs.
#pragma once

#include <optional>

#include "latebind/program/lock.h"
#include "package/undo_log.h"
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
  // `deliver` hands the outputs on. If it or the program throws, the state is left as it was.
  template <class Deliver>
  void run(lb_host* host, const lb_value* given, lb_value* outputs, const Deliver& deliver) {
    if (!has_state_) return run_program(host, given, outputs), deliver();
    const Lock turn(state_mutex_);
    try {
      back_up();
      run_program(host, given, outputs);
      deliver();
    } catch (...) {
      undo_log_.roll_back();
      throw;
    }
    undo_log_.commit();
  }

  // For a host's `find_symbol`.
  void* find_symbol(const char* name) {
    return strcmp(name, "lb_undo_log") == 0 ? static_cast<lb_undo_log*>(&undo_log_) : nullptr;
  }

  const Signature signature;

 private:
  void back_up() {
    for (const Weight& weight : weights_)
      if (weight.needs_backup && !undo_log_.save(&undo_log_, weight.data, weight.size))
        fail(LB_OUT_OF_MEMORY, "cannot allocate %zu bytes to save the model's state in", weight.size);
  }

  void run_program(lb_host* host, const lb_value* given, lb_value* outputs) {
    const Scratch<lb_value> arguments(host, signature.argument_count);
    for (const Weight& weight : weights_)
      arguments[weight.argument].data = weight.data, arguments[weight.argument].owner = this;
    for (size_t n = 0; n < signature.inputs.size(); ++n)
      arguments[signature.inputs[n].argument] =
          needs_copy(given[n]) ? contiguous_copy(host, given[n]) : given[n];

    if (const lb_status status = program_.run(caches_, host, arguments, outputs))
      fail(status, "%s", host->message);
    for (lb_value* output = outputs; output != outputs + program_.output_count; ++output)
      if (output->rank >= 0 && output->owner == this) *output = contiguous_copy(host, *output);

    for (size_t n = 0; n < signature.inputs.size(); ++n) {
      const lb_value& passed = arguments[signature.inputs[n].argument];
      if (!needs_copy(given[n])) continue;
      if (signature.inputs[n].is_mutated) copy_elements(given[n], passed);
      for (lb_value* output = outputs; output != outputs + program_.output_count; ++output)
        if (output->rank >= 0 && output->owner == passed.owner && output->is_whole) *output = given[n];
    }
  }

  static bool needs_copy(const lb_value& value) {
    return value.rank >= 0 &&
           (!is_contiguous(value) || uintptr_t(value.data) & (kDtypes[value.dtype].size - 1));
  }

  const lb_program& program_;
  const std::vector<Weight> weights_;
  void* caches_;
  bool has_state_ = false;
  Mutex state_mutex_;
  UndoLog undo_log_;
};

}  // namespace lb::package
