"""What stops a trace, and the lines of the traced program that it stopped at."""

from __future__ import annotations

import functools
import linecache
import os
import sys
import types
from collections.abc import Iterator
from contextvars import ContextVar

import torch

from latebind._torch_private.graph_lines import original_trace
from latebind._torch_private.module_calls import running_module
from latebind.lowering.errors import MODULE_HEADING, CaptureError, Location

_TORCH = os.path.dirname(torch.__file__) + os.sep
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD = os.path.dirname(os.__file__) + os.sep
# The parts of PyTorch that are written as a user would write them.
_TORCH_LIBRARIES = tuple(_TORCH + name for name in ("nn" + os.sep, "distributions" + os.sep, "functional.py"))
# Ends the qualified name of converted code.
CONVERTED = " (converted)"
COMPREHENSIONS = ("<listcomp>", "<genexpr>", "<dictcomp>", "<setcomp>")

# Those of this trace, in case a bare `except` swallows one.
raised: ContextVar[list[Interruption]] = ContextVar("latebind_interruptions")
# The frame from which the model is called. Frames above it are not the program's.
entry_frame: ContextVar[types.FrameType | None] = ContextVar("latebind_entry_frame", default=None)
# The source lines of the node being traced again, if the program is a graph.
replayed_trace: ContextVar[str | None] = ContextVar("latebind_replayed_trace", default=None)
# The path of each submodule of the model, by its id.
module_paths: ContextVar[dict[int, str]] = ContextVar("latebind_module_paths")


class Interruption(BaseException):
    """Not an Exception, so that the traced program's own handlers let it through."""

    def __init__(self) -> None:
        raised.get([]).append(self)

    def dismiss(self) -> None:
        raised.get().remove(self)


class NeedsConversion(Interruption):
    """A function asked about data. It has to be converted, and the model traced again."""

    def __init__(self, frame: types.FrameType) -> None:
        super().__init__()
        self.frames, self.location = list(program_frames()), current_location()
        self.code, self.globals = frame.f_code, frame.f_globals


class Refusal(Interruption):
    def __init__(self, problem: str, advice: str, location: Location | None = None) -> None:
        super().__init__()
        self.error = CaptureError(problem, location or current_location(), advice)


class Disagreement(Refusal):
    """A value was needed whose kind depends on the path taken. Keeping the paths apart may serve."""


class CannotRejoin(Refusal):
    """Paths leave an object in states that no single one can stand for. Rejoining them later may serve."""


def will_trace_again() -> bool:
    """Whether this trace goes on only to find more functions to convert."""
    return any(isinstance(each, NeedsConversion) for each in raised.get([]))


@functools.cache
def is_program_file(file: str) -> bool:
    if file.startswith(_STANDARD) and "site-packages" not in file:
        return False
    return file.startswith(_TORCH_LIBRARIES) or not file.startswith((_TORCH, _OURS, "<frozen"))


def program_frames() -> Iterator[types.FrameType]:
    """From the innermost outwards."""
    frame: types.FrameType | None = sys._getframe(1)
    entry = entry_frame.get()
    while frame is not None and frame is not entry:
        if is_program_file(frame.f_code.co_filename):
            yield frame
        frame = frame.f_back


def asking_frame() -> types.FrameType | None:
    """That of the program's innermost function. A comprehension is converted with the function around it."""
    return next((frame for frame in program_frames() if frame.f_code.co_name not in COMPREHENSIONS), None)


@functools.lru_cache(maxsize=4096)
def describe_line(file: str, line: int, function: str) -> str:
    return f'  File "{file}", line {line}, in {function}\n    {linecache.getline(file, line).strip()}\n'


def current_trace() -> str:
    """The innermost line outside PyTorch, as a stack trace, and the path of the module that is running."""
    line = next(_current_lines(), "")
    path = module_paths.get({}).get(id(running_module(entry_frame.get())))
    is_new = line and path and MODULE_HEADING not in line
    return f"{line.rstrip()}{MODULE_HEADING}{path}\n" if is_new else line


def current_location() -> Location | None:
    return Location.from_stack_trace("".join(reversed([*_current_lines()])))


def _current_lines() -> Iterator[str]:
    if replayed := replayed_trace.get():
        yield replayed
        return
    for frame in program_frames():
        if original := original_trace(frame):
            yield original
        elif not frame.f_code.co_filename.startswith(_TORCH):
            yield describe_line(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)


def origin_of(error: BaseException) -> Location | None:
    lines, step = [], error.__traceback__
    while step is not None:
        code = step.tb_frame.f_code
        if is_program_file(code.co_filename):
            lines.append(describe_line(code.co_filename, step.tb_lineno, code.co_name))
        step = step.tb_next
    return Location.from_stack_trace("".join(lines))
