"""Finds where a result would depend on the strides of an input.

`x.contiguous()` and `x.reshape(...)` copy or not according to strides, and a trace takes its inputs for
contiguous. That matters only if one of `x` and the result is then written, and the other is read.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from latebind._tracer.interface import Memory
from latebind._tracer.interruptions import current_location
from latebind._tracer.view_tracking import View
from latebind.lowering.errors import Location

# Their results are contiguous, whatever their operands are.
_CONTIGUOUS_RESULTS = frozenset(
    [
        "addmm",
        "baddbmm",
        "bmm",
        "embedding",
        "index_select",
        "mm",
        "new_empty",
        "new_full",
        "new_ones",
        "new_zeros",
        "repeat",
    ]
)


@dataclass(eq=False)
class MaybeCopy:
    """A call whose result is a copy for some strides of `inputs`, and a view for others."""

    inputs: frozenset[fx.Node]
    location: Location | None
    is_result_written: bool = False
    is_source_written: bool = False


@dataclass
class Strides:
    # The inputs whose strides matter, and a line at which they do.
    needed: dict[fx.Node, Location | None] = field(default_factory=dict)
    _variable: set[fx.Node] = field(default_factory=set)  # the inputs that may not be contiguous
    _deciding: dict[Memory, frozenset[fx.Node]] = field(default_factory=dict)
    # Memories that may be one in eager share one list.
    _calls: dict[Memory, list[MaybeCopy]] = field(default_factory=dict)

    def add_input(self, node: fx.Node, memory: Memory, is_contiguous: bool) -> None:
        self._deciding[memory] = frozenset() if is_contiguous else frozenset([node])
        self._variable |= self._deciding[memory]

    def deciding(self, view: View) -> frozenset[fx.Node]:
        """The inputs whose strides decide the view's. For the result of a branch or a loop, any may."""
        if view.is_made_contiguous:
            return frozenset()
        return self._deciding[view.memory] if view.memory in self._deciding else frozenset(self._variable)

    def add_result(self, result: View, operands: Iterable[View], op: Any = None, kwargs: Any = None) -> None:
        is_asked = kwargs and kwargs.get("memory_format") not in (None, torch.preserve_format)
        is_fixed = is_asked or (op is not None and op.overloadpacket.__name__ in _CONTIGUOUS_RESULTS)
        sources = () if is_fixed or result.like.dim() < 2 else map(self.deciding, operands)
        self._deciding[result.memory] = frozenset().union(*sources)

    def add_call(self, source: View, result: View) -> None:
        call = MaybeCopy(self.deciding(source), current_location())
        calls = self._calls[result.memory] = self._calls.setdefault(source.memory, [])
        calls.append(call)
        result.made_by = (*source.made_by, call)

    def write(self, view: View) -> None:
        for call in self._calls.get(view.memory, ()):
            if call in view.made_by:
                call.is_result_written = True
            else:
                call.is_source_written = True

    def read(self, memory: Memory, made_by: tuple[MaybeCopy, ...] = ()) -> None:
        for call in self._calls.get(memory, ()):
            if call.is_source_written if call in made_by else call.is_result_written:
                self.need(call.inputs, call.location)

    def need(self, inputs: Iterable[fx.Node], location: Location | None) -> None:
        for node in inputs:
            self.needed.setdefault(node, location)
