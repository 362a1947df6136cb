// Where a package's programs come from: the file itself, or the application that they were linked into.
#pragma once

#include <memory>

#include "package/container.h"

namespace lb::package {

struct Code {
  virtual ~Code() = default;
  // Nothing of the file runs before the first call of this.
  virtual const lb_program& program(size_t method) = 0;
  // In the libraries that the programs call.
  virtual void* find_symbol(const char* name) = 0;

  std::string level;
};

// Fails if the file's code is not to be had here. A host includes loaded_code.h or linked_code.h, which define it.
std::unique_ptr<Code> code_for(const Container& file);

}  // namespace lb::package
