"""Running a part of a program in eager, where latebind cannot, and telling the user so."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import GraphModule

from latebind.lowering.errors import CompileError, Location

aten = torch.ops.aten


@dataclass(frozen=True)
class EagerPart:
    """`name` says what runs in eager: a line, a function, a graph, a backward graph or a call."""

    name: str
    reason: str
    location: Location | None


@dataclass
class EagerLog:
    """The parts that have run in eager for one backend, each once."""

    parts: dict[tuple[str, Location | None], EagerPart] = field(default_factory=dict)
    breaks: dict[Location | None, str] = field(default_factory=dict)  # the reason for each graph break

    def clear(self) -> None:
        self.parts.clear()
        self.breaks.clear()

    def add(self, part: EagerPart, warns: bool) -> None:
        if self.parts.setdefault((part.name, part.location), part) is part and warns:
            where = f"\n{part.location.describe()}" if part.location else ""
            warnings.warn(
                f"latebind: a {part.name} runs in eager, because {part.reason}{where}", stacklevel=1
            )


@dataclass(frozen=True)
class EagerPolicy:
    """What one `torch.compile` does about a part that it cannot run natively."""

    log: EagerLog
    is_allowed: bool

    def report(self, name: str, reason: str, location: Location | None, warns: bool = True) -> None:
        """To be called before the part runs in eager. Raises if the user has forbidden that."""
        if not self.is_allowed:
            advice = 'Leave out options={"fallback": "error"} to allow that.'
            raise CompileError(f"A {name} would run in eager, because {reason}", location, advice)
        self.log.add(EagerPart(name, reason, location), warns)


def summary_of(error: BaseException) -> str:
    """The error's type and the first line of its message."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:300]}"


def first_location(graph: GraphModule) -> Location | None:
    locations = (Location.from_stack_trace(node.meta.get("stack_trace")) for node in graph.graph.nodes)
    return next(filter(None, locations), None)


def in_aten(graph: GraphModule) -> Callable[[Sequence[Any]], list[Any]]:
    """A function that runs an ATen graph one operator at a time."""
    for module in graph.modules():
        if isinstance(module, GraphModule):
            for node in module.graph.nodes:
                # Capture leaves strides to the compiler, so a view in the graph may not be one in ATen.
                if node.target in (aten.view.default, aten._unsafe_view.default):
                    node.target = aten.reshape.default
            module.recompile()
    return lambda arguments: list(graph(*arguments))
