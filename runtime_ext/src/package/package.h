// Turns a checked file into an instance: chooses the code for this processor, and loads it.
#pragma once

#include "package/instance.h"
#include "package/libraries.h"
#include "package/processor.h"

namespace lb::package {

class Package {
 public:
  // The file's memory holds the weights and the state, so it must last as long as this.
  explicit Package(const Container& file) {
    check_target(file);
    Signature signature(file["signature"]);
    std::vector<Weight> weights = read_weights(file["weights"], signature, file);
    const Json& code = best_code(file["code"]);
    level_ = code["level"].string();

    // Only from here on does any of the file run.
    for (const Json& library : file["libraries"].items())
      bundled_.push_back(open_bundled_library(library["name"].string().c_str(), file.blob(library["data"])));
    code_ = open_library("latebind-program", file.blob(code["data"]));
    const auto* program = static_cast<const lb_program*>(dlsym(code_.get(), "latebind_program"));
    if (!program) fail(LB_RUNTIME_ERROR, "its code holds no program");
    instance_.emplace(*program, std::move(signature), std::move(weights));
  }

  Instance& instance() { return *instance_; }
  const std::string& level() const { return level_; }

  void* find_symbol(const char* name) {
    if (void* own = instance_->find_symbol(name)) return own;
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
  Library code_;
  std::optional<Instance> instance_;  // last, so that it is destroyed before its code is closed
};

}  // namespace lb::package
