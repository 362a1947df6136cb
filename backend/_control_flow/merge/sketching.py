"""Keeps the cost of nested loops from multiplying.

A loop's body is traced several times, and so would each loop inside it be, in each of those passes. Instead,
an inner loop first finds what it carries from sketches: passes in which the loops inside it are traced once,
and give stand-ins for their results. Only a pass with no stand-in can become part of the program.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass

from latebind._tracer.interruptions import will_trace_again


@dataclass
class Pass:
    is_sketch: bool
    has_stand_ins: bool = False


# One for each loop whose body is being traced.
_open: ContextVar[tuple[Pass, ...]] = ContextVar("latebind_loop_passes", default=())


@contextlib.contextmanager
def new_pass(may_sketch: bool) -> Iterator[Pass]:
    """An outermost loop does not sketch, since one more pass through it would cost more than it saves."""
    token = _open.set((*_open.get(), this := Pass(may_sketch and bool(_open.get()))))
    try:
        yield this
    finally:
        _open.reset(token)


def is_thrown_away() -> bool:
    """Whether a loop here may give stand-ins for its results. One that does calls `note_stand_ins`."""
    return will_trace_again() or any(each.is_sketch for each in _open.get())


def note_stand_ins() -> None:
    for each in _open.get():
        each.has_stand_ins |= each.is_sketch
