// Lets Ctrl-C stop a loop when Python runs the .pte. An app leaves these functions null.
#pragma once

#include "latebind/abi.h"
#include "package/poll_timer.h"

// PyGILState_Ensure, PyErr_CheckSignals and PyGILState_Release, which `latebind.load` fills in.
struct lb_python {
  int (*take_gil)();
  int (*check_signals)();
  void (*release_gil)(int);
};

namespace lb::delegate {

// After a failure, the signal handler's exception is pending in Python.
inline lb_status poll_python(const lb_python& python) {
  static thread_local PollTimer timer;
  if (!python.check_signals || !timer.is_due()) return LB_OK;
  const int state = python.take_gil();
  const bool has_raised = python.check_signals() != 0;
  python.release_gil(state);
  return has_raised ? LB_RUNTIME_ERROR : LB_OK;
}

}  // namespace lb::delegate
