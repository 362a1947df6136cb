"""All that a branch or a loop body can change: variables, Python objects and tensors' memory."""

from __future__ import annotations

import contextlib
import functools
import sys
import types
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from latebind._control_flow.merge.growing_list import GrowingList, is_list
from latebind._control_flow.merge.joining import Fork, Joiner, Mismatch
from latebind._control_flow.merge.templates import Filled, Received, Slot, Template, Varying
from latebind._control_flow.objects import iterators, watching
from latebind._control_flow.objects.aliases import Joined, is_mutable
from latebind._control_flow.objects.holders import (
    CONTAINERS,
    Attribute,
    Buffer,
    Contents,
    Native,
    contents,
    describe,
    read_cell,
    refill,
    write_cell,
)
from latebind._control_flow.objects.object_snapshot import ObjectSnapshot
from latebind._control_flow.objects.paths import Path, path_to
from latebind._control_flow.objects.settings import Settings
from latebind._control_flow.values import Missing
from latebind._torch_private.fake_tensors import formula
from latebind._tracer.interface import Memory, Region, Tracer, Uncertain
from latebind._tracer.interruptions import CannotRejoin, Refusal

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
    sources: dict[int, Sequence[Any]] = field(default_factory=dict, compare=False)  # of the slots' tensors
    fork: Fork | None = field(default=None, compare=False)


def _is_private_list(cell: Cell) -> bool:
    """Whether nothing but this variable refers to its list, so that another list may take its place."""
    return is_list(read_cell(cell)) and sys.getrefcount(cell.cell_contents) == 2


def _has_same_items(first: Any, second: Any) -> bool:
    if type(first) is not type(second):
        return False
    return (
        first.is_same(second) if isinstance(first, GrowingList) else contents(first).is_same(contents(second))
    )


class State:
    def __init__(
        self,
        tracer: Tracer,
        cells: Sequence[Cell],
        roots: Sequence[Any],
        variables: Callable[[], dict[str, Any]],
    ) -> None:
        self.tracer, self.cells, self._roots, self._variables = tracer, cells, roots, variables
        self._watcher = watching.watcher_now()
        self._watcher.aliases.check_copies()
        self._private = [_is_private_list(cell) for cell in cells]
        values = [read_cell(cell) for cell in cells]
        lists = [value for value, is_private in zip(values, self._private, strict=True) if is_private]
        others = [value for value, is_private in zip(values, self._private, strict=True) if not is_private]
        items = [item for each in lists for item in (each.tail if isinstance(each, GrowingList) else each)]
        self.snapshot = ObjectSnapshot([*others, *items, tuple(roots)], cells)
        self.snapshot.set_aside = [each.tail if isinstance(each, GrowingList) else each for each in lists]
        self._settings = Settings()
        self.initial = Outcome(values, {}, {})
        self._positions = [iterators.position(value) for value in values]
        self._assign(values)

    def restore(self) -> dict[int, Contents]:
        self._assign(self.initial.variables)
        changes = self.snapshot.restore()
        self._watcher.aliases.accept_changes()
        return changes

    def _assign(self, values: Sequence[Any]) -> None:
        for n, (cell, value) in enumerate(zip(self.cells, values, strict=True)):
            write_cell(
                cell, value.copy() if self._private[n] and value is self.initial.variables[n] else value
            )

    def leave(
        self, region: Region, ignored: Collection[int] = (), survivors: Collection[int] | None = None
    ) -> Outcome:
        """Undoes what a region did, and returns it.

        `ignored` has the ids of cells of no more use, and `survivors` those of all the objects that are.
        """
        self._watcher.aliases.check_copies()
        if self.snapshot.moved_iterators():
            iterators.refuse()
        is_private = list(map(_is_private_list, self.cells))
        values = [Missing.IGNORED if id(cell) in ignored else read_cell(cell) for cell in self.cells]
        for n, first in enumerate(self.initial.variables):
            if iterators.position(first) != self._positions[n]:
                spoiled = self.initial.variables[n] = iterators.Spoiled()
                self._positions[n] = iterators.position(spoiled)
                values[n] = spoiled if values[n] is first else values[n]
            elif self._private[n] and is_private[n] and _has_same_items(first, values[n]):
                values[n] = first
        changes = self.restore()
        for key in [] if survivors is None else changes.keys() - survivors:
            if isinstance(self.snapshot.reached[key], CONTAINERS):
                del changes[key]
        outcome = Outcome(values, changes, self.tracer.undo_writes(region))
        for name in self._settings.restore():
            problem = f"cannot export a change to {name} in a branch or a loop on data."
            raise Refusal(problem, "Change it back on the same path, or change it before the branch or loop.")
        for key in outcome.objects:
            if isinstance(holder := self.snapshot.reached[key], Native):
                raise Refusal(
                    f"cannot export a change to {describe(holder)} in a branch or a loop on data.",
                    "Export cannot see inside it. Use it before or after the branch or loop.",
                )
        return outcome

    def plan(self, outcomes: Sequence[Outcome], fork: Fork | None = None) -> Plan:
        paths = [functools.partial(self._objects_as_in, outcome) for outcome in outcomes]
        joiner = Joiner(self.tracer, self.snapshot.reached, paths, fork, self._watcher.keeps_apart)
        variables = [joiner.variable(values) for values in zip(*(x.variables for x in outcomes), strict=True)]
        objects = {}
        for key in dict.fromkeys(key for outcome in outcomes for key in outcome.objects):
            versions = [self._contents(outcome, key) for outcome in outcomes]
            holder = self.snapshot.reached[key]
            try:
                objects[key] = versions[0].keys, self._join_contents(joiner, holder, versions)
            except Refusal as refusal:
                if not self._watcher.whole_call.is_only_a_cache(holder):
                    raise
                self._watcher.add_cache(holder, refusal)
        memory = [pair for outcome in outcomes for pair in outcome.memory.items()]
        uncertain = {each: held for each, held in memory if isinstance(held, Uncertain)}
        for each, _ in memory:
            if isinstance(each.contents, Uncertain):
                uncertain[each] = each.contents
        written = list(dict.fromkeys(each for each, _ in memory if each not in uncertain))
        return Plan(variables, objects, joiner.slots, written, uncertain, joiner.sources, fork)

    @contextlib.contextmanager
    def _objects_as_in(self, outcome: Outcome) -> Iterator[None]:
        """Redoes a path's changes to objects, for reading an object that only this path hands on."""
        for key, changed in outcome.objects.items():
            refill(self.snapshot.reached[key], changed)
        try:
            yield
        finally:
            for key in outcome.objects:
                refill(self.snapshot.reached[key], self.snapshot.before[key])

    def _contents(self, outcome: Outcome, key: int) -> Contents:
        return outcome.objects.get(key, self.snapshot.before[key])

    def _join_contents(self, joiner: Joiner, holder: Any, versions: Sequence[Contents]) -> list[Template]:
        keys = versions[0].keys
        if any(version.keys != keys for version in versions):
            path = self._path_to(holder)
            if isinstance(holder, Buffer):
                subject = f"`{path.text}`" if path else describe(holder)
                problem = f"cannot export a write to {subject} in a branch or a loop on data."
                raise Refusal(problem, "Keep these values in a tensor.")
            subject = f"`{path.text}`," if path else f"a shared {type(holder).__name__} or object"
            raise CannotRejoin(
                f"cannot export {subject} whose entries depend on data.",
                "Create its entries before the branch or loop. A list may grow if only one local variable "
                "holds it.",
            )
        templates = []
        for position, values in enumerate(zip(*(x.values for x in versions), strict=True)):
            try:
                templates.append(joiner.join(values))
            except Mismatch as mismatch:
                subject = f"{describe(holder)}, which" if isinstance(holder, Attribute) else "an item that"
                if path := self._path_to(holder):
                    subject = f"`{path.entry(keys[position] if isinstance(keys, list) else position)}`, which"
                problem = f"cannot export {subject} is {mismatch.difference}, depending on data."
                raise CannotRejoin(problem, mismatch.advice) from None
        return templates

    def _path_to(self, holder: Any) -> Path | None:
        return path_to(holder, self._variables(), self.snapshot)

    def hand_on(self, plan: Plan, outcome: Outcome) -> tuple[list[fx.Node], list[Origin]]:
        """The nodes for a plan's tensors on one path, and where each slot's tensor came from."""
        tracer, filled = self.tracer, Filled()
        before = {memory: memory.contents for memory in outcome.memory}
        for memory, held in outcome.memory.items():
            memory.contents = held
        try:
            with self._objects_as_in(outcome):
                for template, value in zip(plan.variables, outcome.variables, strict=True):
                    template.take(value, filled)
                for key, (_, templates) in plan.objects.items():
                    for template, value in zip(templates, self._contents(outcome, key).values, strict=True):
                        template.take(value, filled)
            tensors = [filled[n] if n in filled else self._filler(slot) for n, slot in enumerate(plan.slots)]
            memories = [tracer.memory_of(tensor) for tensor in tensors]
            # A tensor that can no longer be read is an error only where its variable is.
            nodes: list[Any] = [
                tracer.read(self._filler(slot) if isinstance(memory.contents, Uncertain) else tensor)
                for tensor, memory, slot in zip(tensors, memories, plan.slots, strict=True)
            ]
            nodes += [memory.contents for memory in plan.written]
            return nodes, [(memory, memory.contents) for memory in memories]
        finally:
            for memory, held in before.items():
                memory.contents = held

    def _filler(self, slot: Slot) -> Tensor:
        shape = [size.least if isinstance(size, Varying) else self.tracer.number(size) for size in slot.shape]
        return torch.zeros(shape, dtype=slot.dtype, device=slot.device)

    def positive_sizes(self, plan: Plan, nodes: Sequence[fx.Node]) -> set[Varying]:
        """Those that are at least 1 in what the current path hands on."""
        shapes = (
            zip(x.shape, node.meta["val"].shape, strict=True)
            for x, node in zip(plan.slots, nodes, strict=False)
        )
        sizes = {size: formula(own) for pairs in shapes for size, own in pairs if isinstance(size, Varying)}
        return {size for size, own in sizes.items() if size.least or self.tracer.decide(own >= 1)}

    def new_tensors(self, plan: Plan, positive: Collection[Varying] = ()) -> list[Tensor]:
        """Fake tensors for what is handed on, with a new symbol for each varying size."""
        tracer = self.tracer
        varying = dict.fromkeys(
            size for slot in plan.slots for size in slot.shape if isinstance(size, Varying)
        )
        symbols = {size: tracer.new_size(1 if size in positive else size.least) for size in varying}
        shapes = [
            [symbols[n] if n in symbols else tracer.number(n) for n in slot.shape] for slot in plan.slots
        ]
        likes: list[Any] = [*plan.slots, *(memory.like for memory in plan.written)]
        shapes += [list(memory.like.shape) for memory in plan.written]
        return [
            tracer.new_tensor(shape, like.dtype, like.device)
            for shape, like in zip(shapes, likes, strict=True)
        ]

    def receive(
        self, plan: Plan, nodes: Sequence[fx.Node], origins: Sequence[Sequence[Origin]]
    ) -> list[Tensor]:
        """Sets the state from handed-on nodes, and returns the tensor of each slot.

        `origins` are what `hand_on` gave for each path.
        """
        tracer, tensors = self.tracer, Received()
        for position, node in enumerate(nodes[: len(plan.slots)]):
            tensors.append(tracer.bind(node))
            memory = tracer.memory_of(tensors[-1])
            for origin, held in (path[position] for path in origins):
                memory.may_be([origin])
                if isinstance(held, Uncertain):
                    memory.contents = held
        for memory, node in zip(plan.written, nodes[len(plan.slots) :], strict=True):
            tracer.overwrite(memory, node)
        for memory, uncertain in plan.uncertain.items():
            tracer.overwrite(memory, uncertain)
        self._assign([template.make(tensors) for template in plan.variables])
        for key, (keys, templates) in plan.objects.items():
            refill(
                self.snapshot.reached[key], Contents(keys, [template.make(tensors) for template in templates])
            )
        self._note_aliases(plan, tensors)
        return tensors

    def _note_aliases(self, plan: Plan, received: Received) -> None:
        aliases, condition = self._watcher.aliases, formula(plan.fork.condition) if plan.fork else None
        for slot, sources in plan.sources.items():
            is_shared = any(isinstance(x, Tensor) and self.tracer.is_in_scope(x) for x in sources)
            aliases.add_tensor(Joined(received[slot], sources, condition), is_shared)
        aliases.accept_changes()
        made = [Joined(x, sources, condition) for x, sources in received.containers.values() if is_mutable(x)]
        if made:
            roots = [*map(read_cell, self.cells), *self._roots]
            aliases.add_copies(
                made,
                ObjectSnapshot(roots, self.cells).reached.keys() | self._watcher.whole_call.reached.keys(),
            )
