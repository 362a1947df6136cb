// The functions of its own that a Python host offers to a program, through `find_symbol`.
#pragma once

#include "python/torch_generator.h"

namespace {

// Runs Python's signal handlers, and so raises KeyboardInterrupt after Ctrl-C.
lb_status poll_signals(lb_host* host) {
  if (!static_cast<Call*>(host)->polls.is_due()) return LB_OK;
  return Call::with_gil(host, [](Call&) {
    if (PyErr_CheckSignals()) throw PythonError{};
  });
}

// Set once, by use_marks().
struct {
  void* function;
  PyObject *listeners, *profiler, *switch_name;
} marks;

// The caller keeps the tuple alive for good.
void use_marks(PyObject* given) {
  marks = {PyLong_AsVoidPtr(PyTuple_GetItem(given, 0)), PyTuple_GetItem(given, 1), PyTuple_GetItem(given, 2),
           PyTuple_GetItem(given, 3)};
}

// The `lb_mark` for a call that is about to start, or null. It needs the GIL.
void* wanted_marks() {
  const bool is_wanted =
      marks.function && (PyList_Size(marks.listeners) || PyDict_GetItem(marks.profiler, marks.switch_name) == Py_True);
  return is_wanted ? marks.function : nullptr;
}

void* find_host_function(const char* name) {
  lb_lend_generator* const lend = lend_generator;
  lb_poll* const poll = poll_signals;
  if (strcmp(name, "lb_poll") == 0) return reinterpret_cast<void*>(poll);
  return strcmp(name, "lb_lend_generator") == 0 ? reinterpret_cast<void*>(lend) : nullptr;
}

}  // namespace
