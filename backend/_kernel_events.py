"""Hears from native code as each of its kernels starts, for `latebind.profile` and for `torch.profiler`."""

from __future__ import annotations

import ctypes
import threading
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from latebind._torch_private import profiler


class Kernel(NamedTuple):
    name: str
    location: str
    module: str


@dataclass(eq=False)
class Listener:
    """Counts the kernels of the thread that made it."""

    thread: int = field(default_factory=threading.get_ident)
    runs: Counter[Kernel] = field(default_factory=Counter)
    nanoseconds: Counter[Kernel] = field(default_factory=Counter)


class _Running(threading.local):
    kernel: Kernel | None = None
    since = 0
    span: profiler.Span | None = None


# The hosts look at these two at the start of each call. Native code calls back only if one of them is on.
listeners: list[Listener] = []
_running = _Running()


@ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_char_p)
def _mark(name: bytes | None, location: bytes, module: bytes) -> None:
    """`lb_mark`."""
    now = time.perf_counter_ns()
    if _running.span is not None:
        _running.span.end()
    for listener in listeners:
        if _running.kernel is not None and listener.thread == threading.get_ident():
            listener.runs[_running.kernel] += 1
            listener.nanoseconds[_running.kernel] += now - _running.since
    _running.kernel = _running.span = None
    if name is not None:
        _running.kernel = kernel = Kernel(
            *(text.decode(errors="replace") for text in (name, location, module))
        )
        if profiler.is_on():
            _running.span = profiler.Span(" ".join(filter(None, [f"latebind::{kernel.name}", *kernel[1:]])))
        _running.since = time.perf_counter_ns()


MARK = ctypes.cast(_mark, ctypes.c_void_p).value
# What `use_marks` in host_functions.h takes.
FOR_HOSTS = (MARK, listeners, *profiler.SWITCH)


def is_wanted() -> bool:
    return bool(listeners) or profiler.is_on()
