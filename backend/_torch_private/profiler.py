"""Whether `torch.profiler` is recording, and a way to add to its trace that calls no operator."""

from __future__ import annotations

from torch._C._profiler import _RecordFunctionFast
from torch.autograd import profiler

# A dict and a key, whose value is True while it records.
SWITCH = vars(profiler), "_is_profiler_enabled"


def is_on() -> bool:
    return profiler._is_profiler_enabled


class Span:
    def __init__(self, name: str) -> None:
        self._record = _RecordFunctionFast(name)
        self._record.__enter__()

    def end(self) -> None:
        self._record.__exit__(None, None, None)
