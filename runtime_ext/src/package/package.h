// Turns a checked file into methods.
#pragma once

#include "package/code.h"
#include "package/method.h"
#include "package/packed_weights.h"

namespace lb::package {

class Package {
 public:
  // The file's memory holds the weights, so it must last as long as this.
  explicit Package(const Container& file) : code_(code_for(file)) {
    for (const Json* each : file.methods()) {
      names_.push_back(method_name(*each));
      methods_.push_back(std::make_unique<Method>(*each, file, state_));
      packed_.add((*each)["weights"], file);
    }
    for (size_t n = 0; n < methods_.size(); ++n) methods_[n]->attach(code_->program(n));
  }

  const std::vector<std::string>& names() const { return names_; }  // of the methods
  Method& method(size_t index) { return *methods_[index]; }
  const std::vector<InitialState>& initial_state() const { return state_; }
  const std::string& level() const { return code_->level; }

  void* find_symbol(Context& context, const char* name) {
    if (void* own = context.find_symbol(name)) return own;
    if (strcmp(name, "lb_shared_panels") == 0) return static_cast<lb_shared_panels*>(&packed_);
    return strncmp(name, "lb_", 3) ? code_->find_symbol(name) : nullptr;  // No library has a host's own.
  }

 private:
  const std::unique_ptr<Code> code_;
  std::vector<std::string> names_;
  std::vector<InitialState> state_;
  PackedWeights packed_;
  std::vector<std::unique_ptr<Method>> methods_;  // last, so that they are destroyed before their code is closed
};

}  // namespace lb::package
