// The code inside a .lbp: chooses the level for this processor, and loads it.
#pragma once

#include "package/code.h"
#include "package/libraries.h"
#include "package/processor.h"

namespace lb::package {

class LoadedCode : public Code {
 public:
  explicit LoadedCode(const Container& file) {
    check_target(file);
    for (const Json* each : file.methods()) {
      const Json& best = best_code((*each)["code"]);
      programs_.push_back(file.blob(best["data"]));
      level = best["level"].string();
    }
    for (const Json& library : file["libraries"].items())
      unopened_.emplace_back(library["name"].string(), file.blob(library["data"]));
  }

  const lb_program& program(size_t method) override {
    for (const auto& [name, code] : unopened_) bundled_.push_back(open_bundled_library(name.c_str(), code));
    unopened_.clear();
    opened_.push_back(open_library("latebind-program", programs_[method]));
    const auto* program = static_cast<const lb_program*>(dlsym(opened_.back().get(), "latebind_program"));
    if (!program) fail(LB_RUNTIME_ERROR, "its code holds no program");
    return *program;
  }

  void* find_symbol(const char* name) override {
    for (void* library : bundled_)
      if (void* address = dlsym(library, name)) return address;
    return nullptr;
  }

 private:
  static void check_target(const Container& file) {
    if (file["target"].string() == "cuda")
      fail(LB_RUNTIME_ERROR, "it is for CUDA, which needs latebind.load");
    if (file["target"].string() == "sources")
      fail(LB_RUNTIME_ERROR, "it holds only weights, for the library that the sources beside it build");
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

  std::vector<Blob> programs_;
  std::vector<std::pair<std::string, Blob>> unopened_;
  std::vector<void*> bundled_;
  std::vector<Library> opened_;
};

std::unique_ptr<Code> code_for(const Container& file) { return std::make_unique<LoadedCode>(file); }

}  // namespace lb::package
