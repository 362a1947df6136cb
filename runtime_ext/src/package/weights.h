// Finds a program's weights in a container, and the first values of its state.
#pragma once

#include <algorithm>

#include "package/container.h"
#include "package/signature.h"

namespace lb::package {

constexpr size_t kNone = SIZE_MAX;

// A tensor that calls change. Each context has its own copy.
struct InitialState {
  Blob contents;
  // For one whose sizes vary: the number by which methods refer to it, and its dtype and first sizes.
  size_t slot = kNone;
  lb_value layout{};

  bool is_resizable() const { return slot != kNone; }
};

// Contiguous, and padded like scratch memory.
struct Weight {
  size_t argument;
  void* data;                 // unless it is state
  size_t state = kNone;       // its position among a context's tensors
  size_t output = kNone;      // of the program, if one takes its place after the call
  bool needs_backup = false;  // state that a failed call may have changed without telling the undo log
};

inline lb_value read_layout(const Json& weight, size_t bytes) {
  lb_value layout{};
  layout.dtype = read_dtype(weight);
  for (const Json& size : read_shape(weight)) layout.sizes[layout.rank++] = size.index(SIZE_MAX / 2);
  if (byte_count(layout) != i64(bytes)) malformed("shape");
  return layout;
}

// Returns its position in `state`. Buffers that were tied, or that several methods have, are there once.
inline size_t add_state(const Json& weight, Blob contents, std::vector<InitialState>& state) {
  InitialState added{contents};
  if (const Json* slot = weight.find("slot"))
    added.slot = slot->index(INT32_MAX), added.layout = read_layout(weight, contents.size);
  for (size_t n = 0; n < state.size(); ++n)
    if (state[n].slot == added.slot && state[n].contents.data == contents.data &&
        state[n].contents.size == contents.size)
      return n;
  state.push_back(added);
  return state.size() - 1;
}

// Fails if any argument of the program is given twice.
inline std::vector<Weight> read_weights(const Json& described, const Signature& signature, const Container& file,
                                        std::vector<InitialState>& state) {
  std::vector<Weight> weights;
  std::vector<size_t> arguments;
  for (const Input& input : signature.inputs) arguments.push_back(input.argument);
  for (const Json& json : described.items()) {
    const Blob blob = file.blob(json["data"]);
    arguments.push_back(json["argument"].index(signature.argument_count));
    Weight& weight = weights.emplace_back(Weight{arguments.back(), blob.data});
    if (!json["state"].boolean()) continue;
    weight.state = add_state(json, blob, state);
    const Json *backup = json.find("backup"), *output = json.find("output");
    weight.needs_backup = !backup || backup->boolean();
    if (output && !state[weight.state].is_resizable()) malformed("output");
    if (output) weight.output = output->index(INT32_MAX);
  }
  std::sort(arguments.begin(), arguments.end());
  if (std::adjacent_find(arguments.begin(), arguments.end()) != arguments.end()) malformed("argument");
  return weights;
}

}  // namespace lb::package
