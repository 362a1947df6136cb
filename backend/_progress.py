"""A line on the terminal that says what a slow compilation is doing. It is erased at the end."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TextIO

_QUIET_SECONDS, _REFRESH_SECONDS = 3.0, 0.5
_ERASE = "\r\x1b[K"

# The stages that this thread is in, outermost first. Compilation passes through PyTorch's frames on its way
# from one to the next, so they cannot be handed down.
_stages: ContextVar[list[str] | None] = ContextVar("latebind_stages", default=None)


@contextlib.contextmanager
def stage(doing: str) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stages = _stages.get()
        if stages is None:
            stages = ["compiling"]
            stack.callback(_stages.reset, _stages.set(stages))
            if _is_terminal(sys.stderr):
                stack.enter_context(_display(stages, sys.stderr))
        stages.append(doing)
        stack.callback(stages.pop)
        yield


def _is_terminal(stream: TextIO | None) -> bool:
    try:
        return stream is not None and stream.isatty()
    except (AttributeError, ValueError):  # replaced by something else, or closed
        return False


@contextlib.contextmanager
def _display(stages: list[str], terminal: TextIO) -> Iterator[None]:
    start, finished = time.monotonic(), threading.Event()

    def show() -> None:
        if finished.wait(_QUIET_SECONDS):
            return
        with contextlib.suppress(OSError, ValueError):
            while not finished.is_set():
                line = f"latebind: {stages[-1]} ({time.monotonic() - start:.0f} s)"
                print(_ERASE + line, end="", file=terminal, flush=True)
                finished.wait(_REFRESH_SECONDS)
            print(_ERASE, end="", file=terminal, flush=True)

    thread = threading.Thread(target=show, name="latebind progress", daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()
