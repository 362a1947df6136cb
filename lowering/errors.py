"""Errors raised while compiling, and the user's source lines that they cite."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass

import torch

_FRAME = re.compile(
    r'File "(?P<file>[^\n]*)", line (?P<line>\d+), in (?P<function>[^\n]*)(\n +(?P<code>.*))?'
)
# Frames in PyTorch, in torchvision's operators and in latebind are never what the user wants to see.
_LIBRARY_FILES = re.compile(
    re.escape(os.path.dirname(torch.__file__) + os.sep)
    + r"|.*[/\\](_capture|_torch_private|torchvision[/\\]ops)[/\\]"
)


@dataclass(frozen=True)
class Location:
    """A line of the user's program."""

    file: str
    line: int
    function: str = ""
    code: str = ""

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"

    def describe(self) -> str:
        heading = f"  {self}, in {self.function}"
        return f"{heading}\n    {self.code}" if self.code else heading

    @staticmethod
    def from_stack_trace(trace: str | None) -> Location | None:
        """The innermost frame that is the user's, else the innermost of all."""
        frames = list(_FRAME.finditer(trace or ""))
        users = [frame for frame in frames if not _LIBRARY_FILES.match(frame["file"])]
        if not frames:
            return None
        frame = (users or frames)[-1]
        return Location(frame["file"], int(frame["line"]), frame["function"], (frame["code"] or "").strip())


class CompileError(RuntimeError):
    """A program, an option or a machine that latebind cannot compile for."""

    def __init__(self, problem: str, location: Location | None = None, advice: str = "") -> None:
        super().__init__("\n".join(filter(None, [problem, location.describe() if location else "", advice])))
        self.location = location


class CaptureError(CompileError):
    """A program that cannot be traced into a graph."""


class SetupError(CompileError):
    """A wrong option, or a tool that this machine lacks. Running in eager would only hide it."""


class Unsupported(Exception):
    """Raised by a rule that does not cover these arguments; the operator then runs in ATen."""
