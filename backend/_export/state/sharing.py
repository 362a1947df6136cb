"""Tensors of a model that share memory. A trace gives each its own, which is right until one is updated."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from latebind._boundary.dense import byte_range, intersect, overlap
from latebind._control_flow.objects.holders import Buffer
from latebind._control_flow.objects.object_snapshot import ObjectSnapshot
from latebind._export.assembly import Held
from latebind._export.inputs import Inputs
from latebind._export.state.assignments import Assignment, Place, held_tensors_by_place
from latebind._torch_private.tensor_kinds import real_tensors, storage_key
from latebind._tracer.interruptions import Refusal
from latebind._tracer.operators import REQUIRE_CONTIGUOUS, REQUIRE_DISJOINT
from latebind._tracer.recorder import Recorder
from latebind.lowering.errors import Location

_SEE_MEMORY = (REQUIRE_CONTIGUOUS, REQUIRE_DISJOINT, torch.ops.aten.resolve_conj.default)
_CLONE = "Give each its own memory with `.clone()`."


@dataclass(frozen=True)
class _Group:
    """Tensors that overlap, as views of one contiguous tensor that covers them all."""

    base: Tensor
    members: list[Tensor]


class Sharing:
    """Lasts for all the traces of one export."""

    def __init__(self, location: Location | None) -> None:
        self._location = location
        self._groups: list[_Group] = []
        # Where the model reassigns a tensor that it also holds elsewhere, and the copy that goes there.
        self._copies: list[tuple[Place, Tensor]] = []

    @contextlib.contextmanager
    def separated(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for place, copy in self._copies:
                undo.callback(place.set, place.get())
                place.set(copy)
            yield

    def make_views(self, recorder: Recorder) -> None:
        for group in self._groups:
            base = recorder.fake(group.base)
            for member in group.members:
                if member is not group.base:
                    start = int(member.storage_offset() - group.base.storage_offset())
                    recorder.stand_in_for(member, _view_like(recorder, base.view(-1), start, member))

    def review(self, recorder: Recorder, snapshot: ObjectSnapshot, assigned: Sequence[Assignment]) -> bool:
        """Looks at what a trace updated. True if that calls for another trace."""
        written = [tensor for node, tensor in recorder.held.items() if recorder.inputs[node].was_written]
        self._refuse_new_sharing(recorder, assigned)
        with real_tensors():
            self._refuse_shared_arrays(recorder, snapshot, written)
            return self._group(recorder, written) or self._separate(snapshot, assigned)

    def _refusal(self, problem: str, location: Location | None = None) -> Refusal:
        return Refusal(f"cannot export a model that {problem}.", _CLONE, location or self._location)

    def _group(self, recorder: Recorder, written: Sequence[Tensor]) -> bool:
        held = [(tensor, byte_range(tensor)) for tensor in recorder.held.values()] if written else []
        for tensor in written:
            own = byte_range(tensor)
            others = [
                x for x, span in held if x is not tensor and intersect(own, span) and overlap(tensor, x)
            ]
            if not others:
                continue
            members = [tensor, *others]
            if len({(storage_key(x), x.dtype, x.is_conj(), x.is_neg()) for x in members}) > 1:
                raise self._refusal("updates memory that two of its tensors read in different ways")
            merged = [group for group in self._groups if any(group.base is x for x in members)]
            members = list({id(x): x for x in (*members, *(x for g in merged for x in g.members))}.values())
            self._groups = [group for group in self._groups if not any(group is each for each in merged)]
            self._groups.append(_Group(_cover(members), members))
            return True
        return False

    def _separate(self, snapshot: ObjectSnapshot, assigned: Sequence[Assignment]) -> bool:
        """After `self.h = self.c = zeros`, an assignment to one attribute must leave the other alone."""
        if not assigned:
            return False
        counts = collections.Counter(id(tensor) for _, tensor in held_tensors_by_place(snapshot))
        grouped = {id(member) for group in self._groups for member in group.members}
        count = len(self._copies)
        for each in assigned:
            if (
                each.place is None
                or each.old is None
                or (counts[id(each.old)] < 2 and id(each.old) not in grouped)
            ):
                continue
            if each.memory.was_written:
                raise self._refusal(f"both reassigns `{each.place.key}` and updates memory that it shares")
            counts[id(each.old)] -= 1
            self._copies.append((each.place, each.old.detach().clone()))
        return len(self._copies) > count

    def _refuse_new_sharing(self, recorder: Recorder, assigned: Sequence[Assignment]) -> None:
        """In eager's next call, two attributes that were given one tensor would see each other's updates."""
        ends_as = {recorder.inputs[node]: recorder.inputs[node] for node in recorder.held}
        ends_as |= {each.memory: recorder.view_of(each.new).memory for each in assigned}
        counts = collections.Counter(ends_as.values())
        if any(memory.was_written and counts[end] > 1 for memory, end in ends_as.items()):
            raise self._refusal("keeps one tensor under two names for its next call, and updates it in place")

    def _refuse_shared_arrays(
        self, recorder: Recorder, snapshot: ObjectSnapshot, written: Sequence[Tensor]
    ) -> None:
        problem = "updates memory that a tensor shares with a NumPy array"
        updated: list[tuple[Tensor, Location | None]] = [(tensor, None) for tensor in written]
        for tensor, before, memory, location in recorder.from_arrays:
            if not torch.isclose(tensor, before, 0, 0, equal_nan=True).all() and _is_shared(
                tensor, snapshot.reached.values()
            ):
                raise self._refusal(problem, location)
            if memory.was_written:
                updated.append((tensor, location))
        for tensor, location in updated:
            if _is_shared(tensor, snapshot.reached.values()):
                raise self._refusal(problem, location)
        holders = (snapshot.reached[key] for key in snapshot.changes())
        changed = [holder.owner for holder in holders if isinstance(holder, Buffer)]
        if changed and any(_is_shared(x, changed) for node, x in recorder.held.items() if node.users):
            raise self._refusal(problem)


def _is_shared(tensor: Tensor, objects: Iterable[Any]) -> bool:
    """Whether a NumPy array among these has memory in common with the tensor."""
    byte_bounds = getattr(np.lib, "array_utils", np).byte_bounds  # NumPy 2 moved it.
    arrays = [each for each in objects if isinstance(each, np.ndarray)]
    return any(intersect(byte_range(tensor), range(*byte_bounds(array))) for array in arrays)


def _cover(members: Sequence[Tensor]) -> Tensor:
    ranges = list(map(byte_range, members))
    whole = range(min(each.start for each in ranges), max(each.stop for each in ranges))
    for member, span in zip(members, ranges, strict=True):
        if span == whole and member.is_contiguous():
            return member
    first = min(members, key=Tensor.storage_offset)
    return first.detach().as_strided([len(whole) // first.element_size()], [1])


def _view_like(recorder: Recorder, vector: Tensor, start: int, real: Tensor) -> Tensor:
    if real.is_contiguous():
        return vector[start : start + real.numel()].view(real.shape)
    with real_tensors():
        places = torch.arange(start, start + len(byte_range(real)) // real.element_size(), device=real.device)
        places = places.as_strided(real.shape, real.stride()).contiguous()
    return recorder.pick(vector, places)


def require_at_run_time(inputs: Inputs, held: Sequence[Held]) -> None:
    """Starts the finished graph with checks of what the trace assumed about its arguments' memory."""
    recorder, root = inputs.recorder, inputs.graphs.root
    names = {id(each.tensor): f"`{each.name}`" for each in held}
    arguments = [node for node in inputs.placeholders if node in recorder.inputs]
    state = [node for node in recorder.held if recorder.inputs[node].was_written]
    with root.graph.inserting_before(next(node for node in root.graph.nodes if node.op != "placeholder")):
        for node, location in recorder.strides.needed.items():
            if node in recorder.held:
                name = names.get(id(recorder.held[node]), "a tensor that it holds")
                problem = f"cannot export a model whose result depends on the strides of {name}."
                raise Refusal(problem, "Make that tensor contiguous, or use `.clone()` here.", location)
            if node in arguments:
                message = (
                    f"`{node.name}` must be contiguous, since the result depends on its strides ({location})"
                )
                root.call(REQUIRE_CONTIGUOUS, (node, message), None)
        for node in arguments:
            others = (
                [each for each in arguments if each is not node] if recorder.inputs[node].was_written else []
            )
            if others or state:
                message = f"`{node.name}` must have memory of its own, since the model writes to it"
                root.call(REQUIRE_DISJOINT, (node, [*others, *state], message), None)
            if node.meta["val"].is_complex() and not recorder.inputs[node].was_written:
                # A conjugate view has no `view_as_real`.
                resolved = root.call(torch.ops.aten.resolve_conj.default, (node,), node.meta["val"])
                node.replace_all_uses_with(resolved, lambda user: user.target not in _SEE_MEMORY)


@dataclass(frozen=True)
class Kept:
    """A tensor that the program keeps between calls."""

    name: str
    tensor: Tensor
    place: Place | None  # if the model assigns a new tensor there

    def in_eager(self) -> Any:
        return self.place.get() if self.place else self.tensor


def kept_tensors(
    recorder: Recorder, snapshot: ObjectSnapshot, assigned: Sequence[Assignment], held: Sequence[Held]
) -> dict[str, Kept]:
    """By the name of each one's placeholder."""
    names = {id(tensor): str(place.key) for place, tensor in held_tensors_by_place(snapshot)}
    names |= {id(each.tensor): each.name for each in held}
    places = {each.memory: each.place for each in assigned}
    kept = {}
    for node, tensor in recorder.held.items():
        if (memory := recorder.inputs[node]).was_written:
            kept[node.name] = Kept(names.get(id(tensor), node.name), tensor, places.get(memory))
    return kept
