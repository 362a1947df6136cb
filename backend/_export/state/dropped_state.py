"""Warns of the Python state that an eager call leaves changed, and that a program does not keep."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, fx

from latebind._control_flow.objects import iterators
from latebind._control_flow.objects.holders import Contents
from latebind._control_flow.objects.object_snapshot import ObjectSnapshot
from latebind._control_flow.values import Missing
from latebind._export.ambient.unpredictable import Opaque
from latebind._export.check.comparison import distance
from latebind._export.check.eager_run import Eager
from latebind._export.state.assignments import Assignment, entries
from latebind._export.state.lineage import is_same_in_every_call
from latebind._torch_private.fake_tensors import SYMBOLIC, FakeTensor
from latebind._torch_private.symbols import tree_flatten, tree_leaves
from latebind._tracer.recorder import Recorder

_PLAIN = (bool, int, float, complex, str, bytes)


@dataclass(frozen=True)
class Change:
    notice: str
    # An empty place was filled with what every call would put there. Whether that is harmless, eager tells.
    may_be_cache: bool = False


def _forgotten(name: str, may_be_cache: bool = False) -> Change:
    return Change(
        f"the model changes {name}, but each exported call starts from its present value", may_be_cache
    )


class Watch:
    """Made before the model is traced."""

    def __init__(self, model: ObjectSnapshot, names: Sequence[str], arguments: Sequence[Any]) -> None:
        self._model = model
        self._arguments = {
            name: ObjectSnapshot([value]) for name, value in zip(names, arguments, strict=True)
        }
        self._positions = list(map(iterators.position, model.held_iterators))

    def changes(self, recorder: Recorder, assigned: Sequence[Assignment]) -> list[Change]:
        found = list(self._of_model(recorder, assigned))
        for iterator, before in zip(self._model.held_iterators, self._positions, strict=False):
            if iterators.position(iterator) != before:
                found.append(_forgotten(_name_of(iterator, self._model)))
        for name, snapshot in self._arguments.items():
            if any(
                key not in self._model.before and differences(snapshot, key, new)
                for key, new in snapshot.changes().items()
            ):
                notice = f"the model changes its argument `{name}`, but an exported call does not"
                found.append(Change(f"{notice}. Return the new value, or update its tensors in place"))
        return found

    def _of_model(self, recorder: Recorder, assigned: Sequence[Assignment]) -> Iterator[Change]:
        snapshot = self._model
        followed = {(id(each.place.holder), each.place.key) for each in assigned if each.place}
        replaced = {each.memory for each in assigned}
        variable = {
            node
            for node, memory in recorder.inputs.items()
            if node not in recorder.held or memory.was_written or memory in replaced
        }
        for key, after in snapshot.changes().items():
            changed = [
                (name, old, new)
                for name, old, new in differences(snapshot, key, after)
                if (key, name) not in followed and not _stands_for(recorder, old, new)
            ]
            # A cache may come with a flag or a length that describes it.
            fills_table = any(isinstance(new, Tensor) for _, _, new in changed)
            for name, old, new in changed:
                is_flag = isinstance(old, _PLAIN) and not fills_table
                is_cache = (
                    not is_flag and new is not Missing.UNBOUND and _is_constant(recorder, new, variable)
                )
                is_attribute = isinstance(name, str) and name.isidentifier()
                yield _forgotten(
                    f"`{name}`" if is_attribute else _name_of(snapshot.reached[key], snapshot), is_cache
                )


def _stands_for(recorder: Recorder, old: Any, new: Any) -> bool:
    return isinstance(old, Tensor) and recorder.has_met(old) and new is recorder.fake(old)


def differences(snapshot: ObjectSnapshot, key: int, after: Contents) -> list[tuple[Any, Any, Any]]:
    """The name, the old value and the new value of each entry that a changed object has changed."""
    before = snapshot.before[key]
    if not (before.values or after.values):  # A set, say, has its contents in its keys.
        return [(None, None, after.keys)]
    old, new = entries(before), entries(after)
    triples = ((name, old.get(name, Missing.UNBOUND), new.get(name, Missing.UNBOUND)) for name in old | new)
    return [triple for triple in triples if not _is_equal(*triple[1:])]


def _is_equal(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if type(first) is not type(second):
        return False
    if isinstance(first, tuple | list):
        return len(first) == len(second) and all(map(_is_equal, first, second))
    return isinstance(first, _PLAIN) and first == second


def _name_of(held: Any, snapshot: ObjectSnapshot) -> str:
    for before in snapshot.before.values():
        for name, value in entries(before).items():
            if value is held and isinstance(name, str):
                return f"`{name}`"
    return f"a {type(held).__name__} that it holds"


def _parts(value: Any) -> list[Any]:
    inside = ObjectSnapshot([holder := [value]])
    tuples = [each for each in inside.reached.values() if isinstance(each, tuple)]
    groups = (holder, *tuples, *(each.values for each in inside.before.values()))
    return [part for group in groups for part in group]


def _is_constant(recorder: Recorder, value: Any, variable: set[fx.Node]) -> bool:
    for part in _parts(value):
        if isinstance(part, (Opaque, *SYMBOLIC)):
            return False
        if isinstance(part, FakeTensor):
            node = recorder.view_of(part).memory.contents
            if not (
                recorder.is_in_scope(part)
                and isinstance(node, fx.Node)
                and is_same_in_every_call(node, variable)
            ):
                return False
    return True


def notices(changes: Sequence[Change], eager: Eager) -> list[str]:
    if any(each.may_be_cache for each in changes) and second_call_is_as_first(eager):
        changes = [each for each in changes if not each.may_be_cache]
    return list(dict.fromkeys(each.notice for each in changes))


def second_call_is_as_first(eager: Eager) -> bool:
    """With only Python's state kept from the first: whether it gives and leaves the same."""
    if not eager.has_data:
        return False
    try:
        with eager.undone() as run:
            first = run.observe(run.call())
            run.rewind_tensors()
            after_first = ObjectSnapshot([eager.model])
            try:
                second = run.observe(run.call())
                changed = [
                    x
                    for key, new in after_first.changes().items()
                    for x in differences(after_first, key, new)
                ]
            finally:
                after_first.restore()
    except Exception:
        return False
    return _is_close(first, second) and all(_is_close(old, new) for _, old, new in changed)


def _is_close(first: Any, second: Any) -> bool:
    leaves, structure = tree_flatten(first)
    if structure != tree_flatten(second)[1]:
        return False
    return all(distance(a, b) <= 1 for a, b in zip(tree_leaves(second), leaves, strict=True))
