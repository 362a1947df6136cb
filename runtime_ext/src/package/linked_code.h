// The code of a model that was built from its sources. Its file holds only weights.
#pragma once

#include "package/code.h"

namespace lb::package {

struct LinkedSymbol {
  const char* name;
  void (*address)();
};

struct LinkedModel {
  const char* id;  // a hash of the code and of the weights' layout, by which the file names them
  const lb_program* const* programs;
  size_t program_count;
  const LinkedSymbol* symbols;  // the functions of XNNPACK, up to a null name
};

// model.cpp defines it.
extern const LinkedModel kLinkedModel;

struct LinkedCode : Code {
  explicit LinkedCode(const Container& file) {
    const Json* id = file.manifest().find("model");
    if (!id || id->string() != kLinkedModel.id || file.methods().size() != kLinkedModel.program_count)
      fail(LB_RUNTIME_ERROR, "it is not the model.weights that was written with this library's sources (model %s)",
           kLinkedModel.id);
    level = "linked";
  }

  const lb_program& program(size_t method) override { return *kLinkedModel.programs[method]; }

  void* find_symbol(const char* name) override {
    const LinkedSymbol* symbol = kLinkedModel.symbols;
    while (symbol->name && strcmp(symbol->name, name)) ++symbol;
    return reinterpret_cast<void*>(symbol->address);
  }
};

std::unique_ptr<Code> code_for(const Container& file) { return std::make_unique<LinkedCode>(file); }

}  // namespace lb::package
