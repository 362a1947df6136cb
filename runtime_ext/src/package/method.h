// A program with its weights, which any host can call on the model's own inputs, in any context.
#pragma once

#include "package/context.h"

namespace lb::package {

class Method {
 public:
  // `described` has its "signature" and "weights". What it has of state is added to `state`.
  Method(const Json& described, const Container& file, std::vector<InitialState>& state)
      : signature(described["signature"]),
        weights_(read_weights(described["weights"], signature, file, state)),
        output_count_(signature.outputs.size()) {
    for (const Weight& weight : weights_) {
      has_state_ |= weight.state != kNone;
      if (weight.output != kNone && weight.output != output_count_++) malformed("output");
    }
  }
  Method(const Method&) = delete;
  ~Method() {
    if (program_) program_->destroy(caches_);
  }

  // Apart from the constructor, so that a whole file can be checked before any of its code runs.
  void attach(const lb_program& program) {
    if (program.abi_version != LB_ABI_VERSION || size_t(program.input_count) != signature.argument_count ||
        size_t(program.output_count) != output_count_)
      fail(LB_RUNTIME_ERROR, "its code does not match its signature");
    caches_ = program.create(), program_ = &program;
  }

  // `given` has passed `signature.check`. An output may alias an input, but never a weight.
  // `deliver` hands the outputs on. If it or the program throws, the state is left as it was.
  template <class Deliver>
  void run(Context& context, lb_host* host, const lb_value* given, lb_value* outputs, const Deliver& deliver) {
    if (!has_state_) return run_program(context, host, given, outputs), deliver();
    const Lock turn(context.turn);
    try {
      back_up(context);
      run_program(context, host, given, outputs);
      deliver();
    } catch (...) {
      context.undo_log.roll_back();
      throw;
    }
    context.undo_log.commit();
    for (const Weight& weight : weights_)
      if (weight.output != kNone) context.state[weight.state].commit();
  }

  const Signature signature;

 private:
  void back_up(Context& context) const {
    for (const Weight& weight : weights_) {
      if (!weight.needs_backup) continue;
      const StateTensor& tensor = context.state[weight.state];
      if (!context.undo_log.save(&context.undo_log, tensor.value().data, tensor.size()))
        fail(LB_OUT_OF_MEMORY, "cannot allocate %zu bytes to save the model's state in", tensor.size());
    }
  }

  void run_program(Context& context, lb_host* host, const lb_value* given, lb_value* outputs) {
    const Scratch<lb_value> values(host, signature.argument_count + output_count_);
    lb_value *const arguments = values, *const results = values + signature.argument_count;
    for (const Weight& weight : weights_) {
      if (weight.state == kNone) arguments[weight.argument].data = weight.data;
      else arguments[weight.argument] = context.state[weight.state].value();
      arguments[weight.argument].owner = this;
    }
    for (size_t n = 0; n < signature.inputs.size(); ++n)
      arguments[signature.inputs[n].argument] =
          needs_copy(given[n]) ? contiguous_copy(host, given[n]) : given[n];

    if (const lb_status status = program_->run(caches_, host, arguments, results))
      fail(status, "%s", host->message);
    const size_t count = signature.outputs.size();
    for (size_t n = 0; n < count; ++n)
      outputs[n] = results[n].rank >= 0 && results[n].owner == this ? contiguous_copy(host, results[n]) : results[n];
    if (output_count_ > count)
      for (const Weight& weight : weights_)
        if (weight.output != kNone) context.state[weight.state].prepare(results[weight.output]);

    for (size_t n = 0; n < signature.inputs.size(); ++n) {
      const lb_value& passed = arguments[signature.inputs[n].argument];
      if (!needs_copy(given[n])) continue;
      if (signature.inputs[n].is_mutated) copy_elements(given[n], passed);
      for (lb_value* output = outputs; output != outputs + count; ++output)
        if (output->rank >= 0 && output->owner == passed.owner && output->is_whole) *output = given[n];
    }
  }

  static bool needs_copy(const lb_value& value) {
    return value.rank >= 0 &&
           (!is_contiguous(value) || uintptr_t(value.data) & (kDtypes[value.dtype].size - 1));
  }

  const std::vector<Weight> weights_;
  size_t output_count_;  // the signature's, then the next value of each resized tensor of the state
  bool has_state_ = false;
  const lb_program* program_ = nullptr;
  void* caches_ = nullptr;
};

}  // namespace lb::package
