// Finds a program's weights in a container.
#pragma once

#include <algorithm>

#include "package/container.h"
#include "package/signature.h"

namespace lb::package {

// Contiguous, and padded like scratch memory. State is a weight that calls write to.
struct Weight {
  size_t argument;
  void* data;
  size_t size;
  bool is_state;
  bool needs_backup;  // state that a failed call may have changed without telling the undo log
};

// Fails if any argument of the program is given twice.
inline std::vector<Weight> read_weights(const Json& described, const Signature& signature,
                                        const Container& file) {
  std::vector<Weight> weights;
  std::vector<size_t> arguments;
  for (const Input& input : signature.inputs) arguments.push_back(input.argument);
  for (const Json& weight : described.items()) {
    const Blob blob = file.blob(weight["data"]);
    arguments.push_back(weight["argument"].index(signature.argument_count));
    const bool is_state = weight["state"].boolean();
    const Json* backup = weight.find("backup");
    weights.push_back({arguments.back(), blob.data, blob.size, is_state, backup ? backup->boolean() : is_state});
  }
  std::sort(arguments.begin(), arguments.end());
  if (std::adjacent_find(arguments.begin(), arguments.end()) != arguments.end()) malformed("argument");
  return weights;
}

}  // namespace lb::package
