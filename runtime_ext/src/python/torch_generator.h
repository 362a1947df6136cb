// Lends PyTorch's default generator to a program, through the state that checkpoints hold.
#pragma once

#include "python/torch_call.h"
// Python.h must come first.
#include "package/saved_generator.h"

namespace {

using lb::package::SavedGenerator;

SavedGenerator& contents(PyObject* state) {
  if (PyObject_Length(state) != sizeof(SavedGenerator)) {
    PyErr_SetString(PyExc_RuntimeError, "latebind cannot read the random state of this release of PyTorch");
    throw PythonError{};
  }
  return *static_cast<SavedGenerator*>(PyLong_AsVoidPtr(Reference(call_method(state, python.data_ptr))));
}

// The GIL keeps other threads from starting to draw. One that had started shows as a change of state.
lb_status lend_generator(lb_host* host, void (*draw)(lb_generator*, const void*), const void* closure) {
  return Call::with_gil(host, [&](Call&) {
    const Reference owner(PyObject_GetAttrString(Reference(PyImport_ImportModule("torch")), "default_generator"));
    const Reference get(PyObject_GetAttrString(owner, "get_state")), set(PyObject_GetAttrString(owner, "set_state"));
    for (;;) {
      const Reference before(call(get));
      lb_generator generator = lb::package::unpacked(contents(before));
      draw(&generator, closure);
      const Reference after(call(get));
      SavedGenerator& saved = contents(after);
      if (memcmp(&saved, &contents(before), offsetof(SavedGenerator, has_spare_normal)) != 0) continue;
      lb::package::pack(generator, saved);
      const Reference done(call(set, after));
      return;
    }
  });
}

}  // namespace
