// Turns a checked file into methods: chooses the code for this processor, and loads it.
#pragma once

#include "package/libraries.h"
#include "package/method.h"
#include "package/packed_weights.h"
#include "package/processor.h"

namespace lb::package {

class Package {
 public:
  // The file's memory holds the weights, so it must last as long as this.
  explicit Package(const Container& file) {
    check_target(file);
    std::vector<Blob> code;
    for (const Json* each : file.methods()) {
      const Json& best = best_code((*each)["code"]);
      names_.push_back(method_name(*each));
      methods_.push_back(std::make_unique<Method>(*each, file, state_));
      packed_.add((*each)["weights"], file);
      code.push_back(file.blob(best["data"]));
      level_ = best["level"].string();
    }

    // Only from here on does any of the file run.
    for (const Json& library : file["libraries"].items())
      bundled_.push_back(open_bundled_library(library["name"].string().c_str(), file.blob(library["data"])));
    for (size_t n = 0; n < code.size(); ++n) {
      code_.push_back(open_library("latebind-program", code[n]));
      const auto* program = static_cast<const lb_program*>(dlsym(code_.back().get(), "latebind_program"));
      if (!program) fail(LB_RUNTIME_ERROR, "its code holds no program");
      methods_[n]->attach(*program);
    }
  }

  const std::vector<std::string>& names() const { return names_; }  // of the methods
  Method& method(size_t index) { return *methods_[index]; }
  const std::vector<InitialState>& initial_state() const { return state_; }
  const std::string& level() const { return level_; }

  void* find_symbol(Context& context, const char* name) {
    if (void* own = context.find_symbol(name)) return own;
    if (strcmp(name, "lb_shared_panels") == 0) return static_cast<lb_shared_panels*>(&packed_);
    if (strncmp(name, "lb_", 3) == 0) return nullptr;  // A host's own, which no library has.
    for (void* library : bundled_)
      if (void* address = dlsym(library, name)) return address;
    return nullptr;
  }

 private:
  static void check_target(const Container& file) {
    if (file["target"].string() == "cuda")
      fail(LB_RUNTIME_ERROR, "it is for CUDA, which needs latebind.load");
    if (file["architecture"].string() != kArchitecture)
      fail(LB_RUNTIME_ERROR, "it was built for the %s architecture, but this machine's is %s",
           file["architecture"].string().c_str(), kArchitecture);
  }

  static const Json& best_code(const Json& choices) {
    for (const std::string_view level : usable_levels())
      for (const Json& code : choices.items())
        if (code["level"].string() == level) return code;
    fail(LB_RUNTIME_ERROR, "it has no code that this processor can run");
  }

  std::string level_;
  std::vector<void*> bundled_;
  std::vector<std::string> names_;
  std::vector<InitialState> state_;
  PackedWeights packed_;
  std::vector<Library> code_;
  std::vector<std::unique_ptr<Method>> methods_;  // last, so that they are destroyed before their code is closed
};

}  // namespace lb::package
