"""Lets Ctrl-C stop a loop in a .pte, through `python_signals.h`."""

from __future__ import annotations

import ctypes
import threading

_FUNCTIONS = (
    *("PyGILState_Ensure", "PyGILState_Release", "PyEval_SaveThread", "PyEval_RestoreThread"),
    *("PyErr_CheckSignals", "PyErr_Fetch"),
)


class Signals(ctypes.Structure):
    """`lb_python`."""

    type: int | None
    value: int | None
    traceback: int | None
    _fields_ = tuple((name, ctypes.c_void_p) for name in (*_FUNCTIONS, "type", "value", "traceback"))

    @staticmethod
    def connect(library: ctypes.CDLL, model: str) -> Signals:
        """The libraries of the first release have none, and their loops cannot be stopped."""
        symbol = f"latebind_python_{model}"
        signals = Signals.in_dll(library, symbol) if hasattr(library, symbol) else Signals()
        for name in _FUNCTIONS:
            setattr(signals, name, ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p))
        return signals

    def raise_if_interrupted(self) -> None:
        # Python runs the handlers of signals on its main thread alone.
        if self.type and threading.current_thread() is threading.main_thread():
            raised = [ctypes.c_void_p(part) for part in (self.type, self.value, self.traceback)]
            self.type = self.value = self.traceback = None
            ctypes.pythonapi.PyErr_Restore(*raised)
