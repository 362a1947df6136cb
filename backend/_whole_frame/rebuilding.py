"""Makes, after a compiled call, the objects that the trace made: its result, and what it stored in others."""

from __future__ import annotations

import collections
import functools
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from latebind._control_flow.merge.growing_list import GrowingList
from latebind._control_flow.objects import holders
from latebind._control_flow.objects.holders import ATOMS, Attribute, Contents, Slots, contents, refill
from latebind._control_flow.objects.object_snapshot import ObjectSnapshot, holds_traced
from latebind._control_flow.runtime.arrays import Array
from latebind._control_flow.values import Missing
from latebind._export.sparse import Sparse
from latebind._torch_private.fake_tensors import SYMBOLIC, FakeTensor
from latebind._torch_private.symbols import tree_leaves
from latebind._tracer.interruptions import Refusal
from latebind._whole_frame.effects import refusal

_CONTAINERS = (collections.OrderedDict, collections.defaultdict, collections.deque, dict, list, set)


@dataclass(slots=True)
class Scope:
    """What one call has to build from."""

    results: Sequence[Any]  # the graph's
    found: Sequence[Any]  # the objects that the guards found
    cells: Sequence[types.CellType]  # the function's own
    made: dict[int, Any] = field(default_factory=dict)


Make = Callable[[Scope], Any]


class Rebuilder:
    """Used while the trace's objects are as it left them."""

    def __init__(
        self, snapshot: ObjectSnapshot, cells: Sequence[types.CellType], output: Callable[[Any], Make]
    ) -> None:
        self._snapshot, self._cells, self._output = snapshot, cells, output
        self.older: list[Any] = []  # the objects from before the call that it needs, in `Scope.found`
        self.changed: list[Any] = []  # those of them that it writes to
        self.keys: list[Any] = []  # of the dicts and sets that it fills. Each call gets these very objects.
        self._made: dict[int, tuple[Any, Make | None]] = {}

    def existing(self, value: Any) -> Make:
        position = next((n for n, each in enumerate(self.older) if each is value), len(self.older))
        self.older[position : position + 1] = [value]
        return lambda scope: scope.found[position]

    def value(self, value: Any) -> Make:
        kind = type(value)
        if issubclass(kind, SYMBOLIC):
            return self._output(value)
        if kind is torch.Size:
            sizes = [*map(self.value, value)]
            return lambda scope: torch.Size([size(scope) for size in sizes])
        if issubclass(kind, (*ATOMS, torch.layout, torch.memory_format, types.EllipsisType)):
            return lambda scope: value
        if kind is Sparse:
            raise refusal("returns or stores a sparse tensor", Refusal)
        is_older = id(value) in self._snapshot.reached or issubclass(kind, Tensor)
        if is_older and kind is not FakeTensor and not (kind is tuple and holds_traced(value)):
            return self.existing(value)
        if id(value) not in self._made:
            self._made[id(value)] = value, None
            self._made[id(value)] = value, _once(id(value), self._new(value))
        if (make := self._made[id(value)][1]) is None:
            raise refusal("makes an object that holds itself")
        return make

    def _new(self, value: Any) -> Make:
        kind: Any = type(value)
        if kind is FakeTensor:
            return self._output(value)
        if kind is GrowingList and value.axis is None:
            rows, split = self._output(value.stacked()), Tensor.tolist if value.of_numbers else Tensor.unbind
            return lambda scope: list(split(rows(scope)))
        if kind is slice or kind is types.MethodType:
            names = ("start", "stop", "step") if kind is slice else ("__func__", "__self__")
            return self._call(lambda parts: kind(*parts), [getattr(value, name) for name in names])
        if issubclass(kind, tuple) and not getattr(value, "__dict__", None):
            return self._call(
                kind if hasattr(kind, "n_fields") else functools.partial(tuple.__new__, kind), value
            )
        is_ours = kind.__module__.startswith("latebind.")
        is_local = "<locals>" in kind.__qualname__ and id(kind) not in self._snapshot.reached
        if is_ours or is_local or holders.has_native_state(kind) or issubclass(kind, tuple | frozenset):
            ours = "a NumPy array" if kind is Array else "a list whose length depends on data"
            what = ours if is_ours else f"a new {kind.__name__}"
            raise refusal(f"returns or stores {what}", Refusal)
        return self._object(value)

    def _call(self, function: Callable[[list[Any]], Any], values: Sequence[Any]) -> Make:
        parts = [*map(self.value, values)]
        return lambda scope: function([part(scope) for part in parts])

    def _object(self, value: Any) -> Make:
        kind: Any = type(value)
        base: Any = next(
            (each for each in (*_CONTAINERS, types.SimpleNamespace) if isinstance(value, each)), object
        )
        options = {collections.defaultdict: "default_factory", collections.deque: "maxlen"}
        option = getattr(value, options[base]) if base in options else None
        views: list[Callable[[Any], Any]] = [lambda made: made] if base in _CONTAINERS else []
        views += [Slots] if holders.slots_of(kind) else []
        views += [lambda made: object.__getattribute__(made, "__dict__")] if kind.__dictoffset__ else []
        fills = [(view, self._contents(contents(view(value)))) for view in views]

        def make(scope: Scope) -> Any:
            made = base.__new__(kind)
            if option is not None:
                base.__init__(made, *([(), option] if base is collections.deque else [option]))
            for view, fill in fills:
                refill(view(made), fill(scope))
            return made

        return make

    def _contents(self, held: Contents) -> Callable[[Scope], Contents]:
        keys = held.keys
        if isinstance(keys, list | frozenset) and holds_traced(keys):
            raise refusal("keeps a tensor as a key or in a set")
        if isinstance(keys, list | frozenset):
            self.keys += tree_leaves(list(keys))
        return self._call(functools.partial(Contents, keys), held.values)

    def write(self, key: int, after: Contents) -> Callable[[Scope], None]:
        """For an object that the snapshot found changed."""
        holder, before = self._snapshot.reached[key], self._snapshot.before[key]
        if isinstance(holder, holders.Native | holders.Buffer):
            raise refusal(f"changes {holders.describe(holder)}")
        target = self._holder(holder)
        if type(holder) is not dict:
            fill = self._contents(after)
            return lambda scope: refill(target(scope), fill(scope))
        # Other entries may be attributes that no guard looks at, so they are left alone.
        old, new = (dict(zip(each.keys, each.values, strict=True)) for each in (before, after))
        kept = [name for name in old if name in new]
        is_reordered = kept != list(new)[: len(kept)]
        removed = list(old) if is_reordered else [name for name in old if name not in new]
        changed = [name for name in new if is_reordered or new[name] is not old.get(name, Missing.UNBOUND)]
        fill = self._contents(Contents(changed, [new[name] for name in changed]))

        def update(scope: Scope) -> None:
            entries, values = target(scope), fill(scope).values
            for name in removed:
                del entries[name]
            entries.update(zip(changed, values, strict=True))

        return update

    def _holder(self, holder: Any) -> Make:
        if isinstance(holder, Attribute):
            if isinstance(holder.owner, dict) and "__name__" not in holder.owner:
                raise refusal("sets an attribute of a tensor")
            return lambda scope: holder
        if isinstance(holder, Slots):
            self.changed.append(holder.owner)
            owner = self.existing(holder.owner)
            return lambda scope: Slots(owner(scope))
        n = next((n for n, cell in enumerate(self._cells) if cell is holder), None)
        if n is not None:
            return lambda scope: scope.cells[n]
        self.changed.append(holder)
        return self.existing(holder)


def _once(key: int, make: Make) -> Make:
    """An object that is stored in two places is one object."""

    def shared(scope: Scope) -> Any:
        if key not in scope.made:
            scope.made[key] = make(scope)
        return scope.made[key]

    return shared
