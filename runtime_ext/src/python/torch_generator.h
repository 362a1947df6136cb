// Lends PyTorch's default generator to a program, through the state that checkpoints hold.
#pragma once

#include "python/torch_call.h"

namespace {

// What `torch.get_rng_state()` returns.
struct SavedGenerator {
  uint64_t seed;
  int32_t left, is_seeded;  // `left` is one more than the words not yet drawn
  uint64_t next, words[LB_GENERATOR_WORDS];
  double unused, spare_normal, also_unused;
  int32_t has_spare_normal;
  alignas(8) float spare_float_normal;
  bool has_spare_float_normal;
};

SavedGenerator& contents(PyObject* state) {
  if (PyObject_Length(state) != sizeof(SavedGenerator)) {
    PyErr_SetString(PyExc_RuntimeError, "latebind cannot read the random state of this release of PyTorch");
    throw PythonError{};
  }
  return *static_cast<SavedGenerator*>(PyLong_AsVoidPtr(Reference(call_method(state, python.data_ptr))));
}

lb_generator unpacked(const SavedGenerator& saved) {
  lb_generator generator{{}, LB_GENERATOR_WORDS + 1 - saved.left, saved.has_spare_normal, saved.spare_normal};
  for (int n = 0; n < LB_GENERATOR_WORDS; ++n) generator.words[n] = uint32_t(saved.words[n]);
  return generator;
}

void pack(const lb_generator& generator, SavedGenerator& saved) {
  for (int n = 0; n < LB_GENERATOR_WORDS; ++n) saved.words[n] = generator.words[n];
  saved.left = LB_GENERATOR_WORDS + 1 - generator.used, saved.next = generator.used;
  saved.has_spare_normal = generator.has_spare_normal, saved.spare_normal = generator.spare_normal;
}

// The GIL keeps other threads from starting to draw. One that had started shows as a change of state.
lb_status lend_generator(lb_host* host, void (*draw)(lb_generator*, const void*), const void* closure) {
  return Call::with_gil(host, [&](Call&) {
    const Reference owner(PyObject_GetAttrString(Reference(PyImport_ImportModule("torch")), "default_generator"));
    const Reference get(PyObject_GetAttrString(owner, "get_state")), set(PyObject_GetAttrString(owner, "set_state"));
    for (;;) {
      const Reference before(call(get));
      lb_generator generator = unpacked(contents(before));
      draw(&generator, closure);
      const Reference after(call(get));
      SavedGenerator& saved = contents(after);
      if (memcmp(&saved, &contents(before), offsetof(SavedGenerator, has_spare_normal)) != 0) continue;
      pack(generator, saved);
      const Reference done(call(set, after));
      return;
    }
  });
}

void* find_generator(const char* name) {
  lb_lend_generator* const lend = lend_generator;
  return strcmp(name, "lb_lend_generator") == 0 ? reinterpret_cast<void*>(lend) : nullptr;
}

}  // namespace
