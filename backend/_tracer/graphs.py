"""Builds nested FX graphs. A region takes what it uses from outside as operands."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from latebind._torch_private.fake_tensors import SYMBOLIC, FakeEnv, formula
from latebind._torch_private.patches.shapes.late_guards import inside_region
from latebind._torch_private.programs import rename
from latebind._tracer import arithmetic
from latebind._tracer.interruptions import Refusal, current_trace
from latebind._tracer.operators import REQUIRE

aten = torch.ops.aten
# Takes the target and the arguments of a call that is about to be recorded, and may refuse it.
CallCheck = Callable[[Any, Sequence[Any]], None]


@dataclass(eq=False)
class Region:
    """The whole program, a branch or a loop body."""

    parent: Region | None
    facts: list[Any]  # conditions that hold whenever it runs
    graph: fx.Graph = field(default_factory=fx.Graph)
    is_open: bool = True
    captured: dict[fx.Node, fx.Node] = field(default_factory=dict)  # the parent's nodes, as seen from here
    # How to get each number that is first known here. A node is made only if something uses it.
    sources: dict[Any, Callable[[], fx.Node]] = field(default_factory=dict)
    numbers: dict[Any, fx.Node] = field(default_factory=dict)
    abbreviations: dict[Any, Any] = field(default_factory=dict)
    required: set[Any] = field(default_factory=set)
    tests: dict[Any, Any] = field(default_factory=dict)  # the outcome of each, by `comparison_of`
    # For each block of outer memory that it writes, what that held before.
    overwritten: dict[Any, Any] = field(default_factory=dict)
    # If it computes a gradient: of which region, and a placeholder for each node that it reads there.
    forward: Region | None = None
    wanted: dict[fx.Node, fx.Node] = field(default_factory=dict)

    def outwards(self) -> Iterator[Region]:
        region: Region | None = self
        while region is not None:
            yield region
            region = region.parent

    def placeholder(self, name: str, value: Any) -> fx.Node:
        last = next(reversed(self.graph.find_nodes(op="placeholder")), None)
        with self.graph.inserting_after(last) if last else self.graph.inserting_before(None):
            node = self.graph.placeholder(name)
        node.target, node.meta["val"] = node.name, value
        return node

    def call(self, target: Any, args: Sequence[Any], value: Any, kwargs: Any = None) -> fx.Node:
        node = self.graph.call_function(target, tuple(args), kwargs)
        node.meta.update(val=value, stack_trace=current_trace())
        return node


class Graphs:
    def __init__(self, fake_env: FakeEnv, check_call: CallCheck) -> None:
        self.fake_env, self._check_call = fake_env, check_call
        self.root = self.region = Region(None, [])
        self.closed: dict[fx.Graph, Region] = {}

    @contextlib.contextmanager
    def nested(self, facts: Sequence[Any] = ()) -> Iterator[Region]:
        outer = self.region
        self.region = region = Region(outer, [*outer.facts, *facts])
        try:
            with inside_region():
                yield region
        finally:
            self.region, region.is_open = outer, False

    @contextlib.contextmanager
    def reopened(self, region: Region) -> Iterator[None]:
        outer, self.region, region.is_open = self.region, region, True
        try:
            with inside_region():
                yield
        finally:
            self.region, region.is_open = outer, False

    @contextlib.contextmanager
    def around(self) -> Iterator[None]:
        """Makes the region around the current one current."""
        inner = self.region
        self.region = inner.parent or inner
        try:
            yield
        finally:
            self.region = inner

    def call(self, target: Any, args: Sequence[Any], value: Any, kwargs: Mapping[str, Any] = {}) -> fx.Node:
        """Arguments may be nodes of any enclosing region, and symbolic numbers."""
        args, kwargs = fx.node.map_aggregate((tuple(args), dict(kwargs)), self._argument)
        self._check_call(target, args)
        return self.region.call(target, args, value, kwargs)

    def item(self, node: fx.Node, index: int) -> fx.Node:
        return self.call(operator.getitem, (node, index), node.meta["val"][index])

    def _argument(self, argument: Any) -> Any:
        if isinstance(argument, SYMBOLIC):
            argument = self.number(formula(argument))
        return self.local(argument) if isinstance(argument, fx.Node) else argument

    def local(self, node: fx.Node, region: Region | None = None) -> fx.Node:
        region = region or self.region
        if node.graph is region.graph:
            return node
        if region.forward is not None and node.graph is region.forward.graph:
            return self._from_forward(node, region, region.forward)
        if region.parent is None:
            raise escaped()
        outer = self.local(node, region.parent)
        if outer not in region.captured:
            value = outer.meta["val"]
            if isinstance(value, torch.SymFloat):  # A saved subgraph cannot take a float.
                box = self.fake_env.tensor((), torch.float64, torch.device("cpu"))
                boxed = region.parent.call(aten.scalar_tensor.default, [outer], box, {"dtype": box.dtype})
                inner = region.call(aten._local_scalar_dense.default, [self.local(boxed, region)], value)
            else:
                inner = region.placeholder(outer.name, value)
            region.captured[outer] = inner
        return region.captured[outer]

    def _from_forward(self, node: fx.Node, region: Region, forward: Region) -> fx.Node:
        if outer := next((outer for outer, inner in forward.captured.items() if inner is node), None):
            return self.local(outer, region)
        if node not in region.wanted:
            region.wanted[node] = region.placeholder(node.name, node.meta["val"])
        return region.wanted[node]

    def outermost(self, node: fx.Node) -> fx.Node:
        """The inverse of `local`."""
        for region in self.region.outwards():
            if node.op == "placeholder" and node.graph is region.graph:
                node = next((outer for outer, inner in region.captured.items() if inner is node), node)
        return node

    # Numbers

    def define(self, expr: Any, source: Callable[[], fx.Node]) -> None:
        if expr.free_symbols and not self.knows(expr):
            self.region.sources[expr] = functools.cache(source)

    def define_from(self, node: fx.Node) -> None:
        """Makes a node the source of the numbers that are new in its value."""
        value, region = node.meta["val"], self.region
        if isinstance(value, SYMBOLIC):
            self.define(formula(value), lambda: node)
        if not isinstance(value, Tensor):
            return
        readings = [
            *((aten.sym_size.int, (node, dim), size) for dim, size in enumerate(value.shape)),
            *((aten.sym_stride.int, (node, dim), stride) for dim, stride in enumerate(value.stride())),
            (aten.sym_storage_offset.default, (node,), value.storage_offset()),
        ]
        for reading in readings:
            if isinstance(reading[2], torch.SymInt):
                self.define(formula(reading[2]), functools.partial(region.call, *reading))

    def _source(self, expr: Any) -> Callable[[], fx.Node] | None:
        return next((each.sources[expr] for each in self.region.outwards() if expr in each.sources), None)

    def knows(self, expr: Any) -> bool:
        """Whether the current region can compute the expression."""
        if not expr.free_symbols or self._source(expr):
            return True
        return not expr.is_Symbol and all(map(self.knows, expr.args))

    def number(self, expr: Any) -> Any:
        """A node of the current region with this value, or a constant."""
        if not expr.free_symbols:
            return self.fake_env.number(expr)
        numbers = self.region.numbers
        if expr not in numbers:
            if source := self._source(expr):
                numbers[expr] = self.local(source())
            elif expr.is_Symbol:
                raise escaped()
            else:
                numbers[expr] = arithmetic.compute(self, expr)
        return numbers[expr]

    def abbreviate(self, expr: Any) -> Any:
        """A new symbol that stands for an integer expression."""
        for region in self.region.outwards():
            if expr in region.abbreviations:
                return region.abbreviations[expr]
        symbol = self.region.abbreviations[expr] = self.fake_env.symbol_like(expr)
        node = self.call(operator.add, [self.number(expr), 0], symbol)
        self.define_from(node)
        return symbol

    def require(self, claim: Any, message: str) -> None:
        if claim is not sympy.true and not any(claim in each.required for each in self.region.outwards()):
            self.region.required.add(claim)
            self.call(REQUIRE, (self.number(claim), message), None)

    # Regions

    def close(self, regions: Sequence[Region], own: int = 0) -> tuple[list[fx.Node], list[fx.Node]]:
        """Gives finished regions the same operands after their `own` first ones: subgraphs, operands."""
        taken = (pair for region in regions for pair in region.captured.items())
        operands = list(dict.fromkeys(outer for outer, inner in taken if inner.op == "placeholder"))
        subgraphs = []
        for region in regions:
            order = region.graph.find_nodes(op="placeholder")[:own]
            for outer in operands:
                order.append(region.captured.get(outer) or region.placeholder(outer.name, outer.meta["val"]))
            for node in reversed(order):
                if node is not (first := next(iter(region.graph.nodes))):
                    first.prepend(node)
            subgraphs.append(self.region.graph.create_node("get_attr", "region"))
            subgraphs[-1].meta["graph"] = region.graph
            self.closed[region.graph] = region
        return subgraphs, operands


def as_module(graph: fx.Graph, numbers: Iterator[int]) -> fx.GraphModule:
    """For a finished graph. `numbers` names its regions."""
    subgraphs = {}
    for node in graph.nodes:
        if node.op == "get_attr":
            node.target = f"region_{next(numbers)}"
            rename(node, node.target)
            subgraphs[node.target] = as_module(node.meta.pop("graph"), numbers)
    return fx.GraphModule(subgraphs, graph)


def escaped() -> Refusal:
    return Refusal(
        "cannot export a value that left a branch or a loop on data by a way that export cannot follow.",
        "Hand it on in a local variable, or return it.",
    )
