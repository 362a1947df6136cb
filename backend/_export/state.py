"""All that a branch or a loop body can change: variables, Python objects and tensors' memory."""

from __future__ import annotations

import sys
import types
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from latebind._export import iterators
from latebind._export.graphs import Region
from latebind._export.heap import Contents, Heap, contents, read_cell, refill, write_cell
from latebind._export.interruptions import Refusal
from latebind._export.joining import Fork, Joiner, Mismatch
from latebind._export.lists import GrowingList
from latebind._export.memory import Memory, Uncertain
from latebind._export.recorder import Recorder
from latebind._export.templates import Filled, Slot, Template, Varying
from latebind._export.values import Missing

Cell = types.CellType
# A tensor's memory, and what that held at the end of a path.
Origin = tuple[Memory, fx.Node | Uncertain]


@dataclass(frozen=True)
class Outcome:
    """The state at the end of one path. It lists only the objects and the memory that changed."""

    variables: list[Any]
    objects: dict[int, Contents]
    memory: dict[Memory, fx.Node | Uncertain]


@dataclass(frozen=True)
class Plan:
    """How several outcomes become one. A region hands on one tensor for each slot, then for each memory."""

    variables: list[Template]
    objects: dict[int, tuple[Any, list[Template]]]
    slots: list[Slot]
    written: list[Memory]
    uncertain: dict[Memory, Uncertain]


def _is_private_list(cell: Cell) -> bool:
    """Whether nothing but this variable refers to its list, so that another list may take its place."""
    return type(read_cell(cell)) in (list, GrowingList) and sys.getrefcount(cell.cell_contents) == 2


def _has_same_items(first: Any, second: Any) -> bool:
    if type(first) is not type(second) or not contents(first).is_same(contents(second)):
        return False
    return not isinstance(first, GrowingList) or _has_same_items(first.tail, second.tail)


class State:
    def __init__(self, recorder: Recorder, cells: Sequence[Cell], roots: Sequence[Any]) -> None:
        self.recorder, self.cells = recorder, cells
        self._private = [_is_private_list(cell) for cell in cells]
        values = [read_cell(cell) for cell in cells]
        lists = [value for value, is_private in zip(values, self._private, strict=True) if is_private]
        others = [value for value, is_private in zip(values, self._private, strict=True) if not is_private]
        items = [item for each in lists for item in (each.tail if isinstance(each, GrowingList) else each)]
        self._heap = Heap([*others, *items, *roots], cells)
        self.initial = Outcome(values, {}, {})
        self._positions = [iterators.position(value) for value in values]
        self._held_positions = list(map(iterators.position, self._heap.held_iterators))
        self.restore()

    def restore(self) -> dict[int, Contents]:
        self._assign(self.initial.variables)
        return self._heap.restore()

    def _assign(self, values: Sequence[Any]) -> None:
        for n, (cell, value) in enumerate(zip(self.cells, values, strict=True)):
            write_cell(
                cell, value.copy() if self._private[n] and value is self.initial.variables[n] else value
            )

    def leave(self, region: Region, ignored: Collection[int] = ()) -> Outcome:
        """Undoes what a region did, and returns it. `ignored` has the ids of cells of no more use."""
        if list(map(iterators.position, self._heap.held_iterators)) != self._held_positions:
            iterators.refuse()
        values = [Missing.IGNORED if id(cell) in ignored else read_cell(cell) for cell in self.cells]
        for n, first in enumerate(self.initial.variables):
            if iterators.position(first) != self._positions[n]:
                spoiled = self.initial.variables[n] = iterators.Spoiled()
                self._positions[n] = iterators.position(spoiled)
                values[n] = spoiled if values[n] is first else values[n]
            elif self._private[n] and _has_same_items(first, values[n]):
                values[n] = first
        return Outcome(values, self.restore(), self.recorder.memories.undo(region))

    def plan(self, outcomes: Sequence[Outcome], fork: Fork | None = None) -> Plan:
        joiner = Joiner(self.recorder, self._heap.reached, fork)
        variables = [joiner.variable(values) for values in zip(*(x.variables for x in outcomes), strict=True)]
        objects = {}
        for key in dict.fromkeys(key for outcome in outcomes for key in outcome.objects):
            versions = [self._contents(outcome, key) for outcome in outcomes]
            objects[key] = versions[0].keys, self._join_contents(joiner, self._heap.reached[key], versions)
        memory = [pair for outcome in outcomes for pair in outcome.memory.items()]
        uncertain = {each: held for each, held in memory if isinstance(held, Uncertain)}
        for each, _ in memory:
            if isinstance(each.contents, Uncertain):
                uncertain[each] = each.contents
        written = list(dict.fromkeys(each for each, _ in memory if each not in uncertain))
        return Plan(variables, objects, joiner.slots, written, uncertain)

    def _contents(self, outcome: Outcome, key: int) -> Contents:
        return outcome.objects.get(key, self._heap.before[key])

    @staticmethod
    def _join_contents(joiner: Joiner, holder: Any, versions: Sequence[Contents]) -> list[Template]:
        if any(version.keys != versions[0].keys for version in versions):
            raise Refusal(
                f"cannot export a shared {type(holder).__name__} or object whose entries depend on data.",
                "Create its entries before the branch or loop. A list may grow if only one local variable "
                "holds it.",
            )
        try:
            return [joiner.join(values) for values in zip(*(x.values for x in versions), strict=True)]
        except Mismatch as mismatch:
            problem = f"cannot export an item or attribute that is {mismatch.difference}, depending on data."
            raise Refusal(problem, mismatch.advice) from None

    def hand_on(self, plan: Plan, outcome: Outcome) -> tuple[list[fx.Node], list[Origin]]:
        """The nodes for a plan's tensors on one path, and where each slot's tensor came from."""
        recorder, filled = self.recorder, Filled()
        before = {memory: memory.contents for memory in outcome.memory}
        for memory, held in outcome.memory.items():
            memory.contents = held
        try:
            for template, value in zip(plan.variables, outcome.variables, strict=True):
                template.take(value, filled)
            for key, (_, templates) in plan.objects.items():
                for template, value in zip(templates, self._contents(outcome, key).values, strict=True):
                    template.take(value, filled)
            tensors = [filled[n] if n in filled else self._filler(slot) for n, slot in enumerate(plan.slots)]
            views = [recorder.view_of(tensor) for tensor in tensors]
            # A tensor that can no longer be read is an error only where its variable is.
            nodes = [
                recorder.node_of(
                    self._filler(slot) if isinstance(view.memory.contents, Uncertain) else tensor
                )
                for tensor, view, slot in zip(tensors, views, plan.slots, strict=True)
            ]
            nodes += [memory.contents for memory in plan.written]
            origins = [(view.memory, view.memory.contents) for view in views]
            return [recorder.graphs.local(node) for node in nodes], origins
        finally:
            for memory, held in before.items():
                memory.contents = held

    def _filler(self, slot: Slot) -> Tensor:
        shape = [0 if isinstance(size, Varying) else self.recorder.world.number(size) for size in slot.shape]
        return torch.zeros(shape, dtype=slot.dtype, device=slot.device)

    def new_tensors(self, plan: Plan) -> list[Tensor]:
        """Fake tensors for what is handed on, with a new symbol for each varying size."""
        world = self.recorder.world
        varying = dict.fromkeys(
            size for slot in plan.slots for size in slot.shape if isinstance(size, Varying)
        )
        symbols = {size: world.size() for size in varying}
        shapes = [
            [symbols[n] if n in symbols else world.number(n) for n in slot.shape] for slot in plan.slots
        ]
        likes: list[Any] = [*plan.slots, *(memory.like for memory in plan.written)]
        shapes += [list(memory.like.shape) for memory in plan.written]
        return [
            world.tensor(shape, like.dtype, like.device) for shape, like in zip(shapes, likes, strict=True)
        ]

    def receive(self, plan: Plan, nodes: Sequence[fx.Node], origins: Sequence[Sequence[Origin]]) -> None:
        """Sets the state from handed-on nodes. `origins` are what `hand_on` gave for each path."""
        recorder, tensors = self.recorder, []
        for position, node in enumerate(nodes[: len(plan.slots)]):
            recorder.graphs.define_from(node)
            tensors.append(recorder.track(node.meta["val"], node))
            memory = recorder.view_of(tensors[-1]).memory
            for origin, held in (path[position] for path in origins):
                memory.may_be([origin])
                if isinstance(held, Uncertain):
                    memory.contents = held
        for memory, node in zip(plan.written, nodes[len(plan.slots) :], strict=True):
            recorder.memories.replace(memory, node)
        for memory, uncertain in plan.uncertain.items():
            recorder.memories.replace(memory, uncertain)
        self._assign([template.make(tensors) for template in plan.variables])
        for key, (keys, templates) in plan.objects.items():
            refill(
                self._heap.reached[key], Contents(keys, [template.make(tensors) for template in templates])
            )
