// Lets Ctrl-C or another thread stop a loop when Python runs the .pte. An app leaves these functions null.
#pragma once

#include "latebind/abi.h"
#include "package/poll_timer.h"

struct lb_python {
  // `latebind.load` fills these in.
  int (*PyGILState_Ensure)();
  void (*PyGILState_Release)(int);
  void* (*PyEval_SaveThread)();
  void (*PyEval_RestoreThread)(void*);
  int (*PyErr_CheckSignals)();
  void (*PyErr_Fetch)(void**, void**, void**);
  // What a signal's handler raised. ExecuTorch's binding aborts if an exception is left pending.
  void *type, *value, *traceback;
};

namespace lb::delegate {

inline lb_status poll_python(lb_python& python) {
  static thread_local PollTimer timer;
  if (!python.PyErr_CheckSignals || !timer.is_due()) return LB_OK;
  const int state = python.PyGILState_Ensure();
  python.PyEval_RestoreThread(python.PyEval_SaveThread());  // ExecuTorch's binding holds the GIL for a whole call.
  const bool has_raised = python.PyErr_CheckSignals() != 0;
  if (has_raised) python.PyErr_Fetch(&python.type, &python.value, &python.traceback);
  python.PyGILState_Release(state);
  return has_raised ? LB_RUNTIME_ERROR : LB_OK;
}

}  // namespace lb::delegate
