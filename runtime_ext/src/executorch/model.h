// How a compiled model makes itself known to the delegate. Each model's `model.cpp` defines one.
#pragma once

#include "latebind/abi.h"

// Libraries from different releases pass these to each other, so a change needs a new backend name.
extern "C" {

struct lb_symbol {
  const char* name;
  void (*address)();
};

// What the calling thread and the delegate tell each other, since ExecuTorch passes only a code.
struct lb_thread {
  lb_status status;  // of the latest load or call
  char message[LB_MESSAGE_SIZE];
  void* generator;  // the bytes of `torch.get_rng_state()`, to draw from; null for the model's own
  size_t generator_size;
};

struct lb_model {
  const char* id;  // a hash of the code and the interface, by which a .pte names them
  const lb_program* program;
  // JSON: the signature, and where each weight lies in the payload. It is here, and not read from the
  // .pte, so that no file can make the code run on memory of the wrong size.
  const char* interface;
  const char* level;            // what the processor must support, or "" for the toolchain's default
  const lb_symbol* symbols;     // "lb_mark", "lb_poll" and the functions of XNNPACK, up to a null name
  lb_thread* (*this_thread)();  // null until the model is registered
  lb_model* next;
};

}  // extern "C"

namespace lb::delegate {

// Also registers the backend for that version of the payload, unless another model's library has.
bool register_model(lb_model& model, int version);

}  // namespace lb::delegate
