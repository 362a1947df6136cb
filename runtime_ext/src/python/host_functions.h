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

void* find_host_function(const char* name) {
  lb_lend_generator* const lend = lend_generator;
  lb_poll* const poll = poll_signals;
  if (strcmp(name, "lb_poll") == 0) return reinterpret_cast<void*>(poll);
  return strcmp(name, "lb_lend_generator") == 0 ? reinterpret_cast<void*>(lend) : nullptr;
}

}  // namespace
