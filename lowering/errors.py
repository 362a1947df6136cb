"""Errors raised while compiling, and the user's source lines that they cite."""

from __future__ import annotations

import ast
import itertools
import linecache
import os
import re
import textwrap
from dataclasses import dataclass, field, replace

import torch

_FRAME = re.compile(
    r'File "(?P<file>[^\n]*)", line (?P<line>\d+), in (?P<function>[^\n]*)(\n +(?P<code>.*))?'
)
# Frames in PyTorch, in torchvision's operators and in latebind are never what the user wants to see.
_LIBRARY_FILES = re.compile(
    re.escape(os.path.dirname(torch.__file__) + os.sep)
    + r"|.*[/\\](_capture|_torch_private|torchvision[/\\]ops)[/\\]"
)
_INSTALLED = re.compile(r".*[/\\](site|dist)-packages[/\\]")
# Dynamo names a module by the expression that reached it, as in `L['self']._modules['layers'][0]`.
_ITEM = re.compile(r"\[('?)([^]]*?)\1\]")
_DYNAMO_NOISE = re.compile(r"^[LG](\.self\b)?(?=\.|$)|\._modules\b")
MODULE_HEADING = "\nModule: "
_MOST_LINES = 12  # of one statement


@dataclass(frozen=True)
class Location:
    """A line of the user's program."""

    file: str
    line: int
    function: str = ""
    code: str = ""
    # For a line of an installed library: the calls that led to it, down from the user's own line.
    callers: tuple[Location, ...] = field(default=(), compare=False, repr=False)
    # The path of the submodule that was running, such as "encoder.layers.0".
    module: str = field(default="", compare=False)

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"

    def describe(self) -> str:
        heading = f"  {self}, in {self.function}"
        return f"{heading}\n    {self.code}" if self.code else heading

    def describe_with_callers(self) -> str:
        """Shows the whole statement here and at the user's own line. This reads and parses their files."""
        lines = []
        for n, each in enumerate([*self.callers, self]):
            installed = _INSTALLED.match(each.file)
            place = f"{each.file[installed.end() :]}:{each.line}" if installed else each
            lines.append(f"  {place}, in {each.function}")
            if n in (0, len(self.callers)) and each.code:
                lines.append(textwrap.indent(_statement_at(each.file, each.line) or each.code, "    "))
        return "\n".join(lines)

    @staticmethod
    def of(node: torch.fx.Node) -> Location | None:
        """With its module, which export adds to the trace, and Dynamo keeps beside it."""
        trace = node.meta.get("stack_trace") or ""
        location = Location.from_stack_trace(trace)
        calls = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack")
        if calls:
            module = _DYNAMO_NOISE.sub("", _ITEM.sub(r".\2", [*calls.values()][-1][0])).lstrip(".")
        else:
            module = trace.rpartition(MODULE_HEADING)[2].strip() if MODULE_HEADING in trace else ""
        return location and replace(location, module=module)

    @staticmethod
    def from_stack_trace(trace: str | None) -> Location | None:
        """The innermost frame that is the user's, else the innermost of all."""
        frames = [
            Location(frame["file"], int(frame["line"]), frame["function"], (frame["code"] or "").strip())
            for frame in _FRAME.finditer(trace or "")
        ]
        if not frames:
            return None
        *callers, innermost = [x for x in frames if not _LIBRARY_FILES.match(x.file)] or frames[-1:]
        if not _INSTALLED.match(innermost.file):
            return innermost
        own = max((n for n, each in enumerate(callers) if not _INSTALLED.match(each.file)), default=0)
        # A converted function has a frame for each of its open blocks.
        calls = itertools.groupby([*callers[own:], innermost], lambda each: (each.file, each.function))
        return replace(innermost, callers=tuple([*blocks][-1] for _, blocks in calls)[:-1])


def _statement_at(file: str, line: int) -> str:
    """The innermost statement around a line. Of an `if` or the like, only the part before its body."""
    source = linecache.getlines(file)
    try:
        statements = [node for node in ast.walk(ast.parse("".join(source))) if isinstance(node, ast.stmt)]
    except SyntaxError:  # The file has been edited since it was imported.
        return ""
    for node in reversed(statements):
        body = getattr(node, "body", None)
        end = max(node.lineno, body[0].lineno - 1) if body else node.end_lineno or node.lineno
        if node.lineno <= line <= end:
            lines = [each for each in source[node.lineno - 1 : end] if each.strip()[:1] not in ("", "#")]
            text = textwrap.dedent("".join(lines[:_MOST_LINES])).rstrip()
            return f"{text}\n    ..." if len(lines) > _MOST_LINES else text
    return ""


class CompileError(RuntimeError):
    """A program, an option or a machine that latebind cannot compile for."""

    def __init__(self, problem: str, location: Location | None = None, advice: str = "") -> None:
        where = location.describe_with_callers() if location else ""
        super().__init__("\n".join(filter(None, [problem, where, advice])))
        self.location = location


class CaptureError(CompileError):
    """A program that cannot be traced into a graph."""


class SetupError(CompileError):
    """A wrong option, or a tool that this machine lacks. Running in eager would only hide it."""


class Unsupported(Exception):
    """Raised by a rule that does not cover these arguments; the operator then runs in ATen."""
