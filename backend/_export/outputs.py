"""Ends the traced graph: what it writes back to its inputs, and what it returns."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx

from latebind._export.heap import Contents, Heap
from latebind._export.interruptions import Refusal
from latebind._export.lineage import is_kept_or_rebuilt
from latebind._export.lists import GrowingList
from latebind._export.memory import Memory, Uncertain
from latebind._export.operators import JAGGED
from latebind._export.recorder import Recorder
from latebind._export.sequences import Counted
from latebind._export.values import Missing
from latebind._torch_private.fake_tensors import SYMBOLIC, formula
from latebind._torch_private.jagged import Jagged, is_jagged, stored_values
from latebind._torch_private.programs import TreeSpec
from latebind._torch_private.symbols import known, tree_flatten
from latebind.lowering.errors import Location

aten = torch.ops.aten


def finish(recorder: Recorder, result: Any, model: Heap, location: Location | None) -> TreeSpec:
    """`location` is the model's, for errors that no one line of it is to blame for."""
    leaves, spec = tree_flatten(result)
    assigned = dict(_assignments(recorder, model, location))
    new_values = {memory: recorder.node_of(value.clone()) for memory, value in assigned.items()}
    results = [_result(recorder, leaf, set(assigned), location) for leaf in leaves]
    for node, memory in recorder.inputs.items():
        contents = new_values.get(memory, memory.contents)
        if isinstance(contents, Uncertain):
            raise contents.refusal()
        memory.was_written = contents is not node
        if memory.was_written:
            recorder.graphs.call(aten.copy_.default, (node, contents), node.meta["val"])
    recorder.graphs.root.graph.output(tuple(results))
    return spec


def _assignments(
    recorder: Recorder, model: Heap, location: Location | None
) -> Iterator[tuple[Memory, Tensor]]:
    """The tensors that the model read, and then replaced by others for its next call."""
    for name, old, new in _changes(model):
        if not _is_replaced(recorder, old, new):
            continue
        if _is_alike(old, new):
            yield recorder.view_of(old).memory, new
        elif not _is_regrown_table(recorder, old, new):
            raise Refusal(
                f"cannot export a model that replaces `{name}` by a tensor of another size or dtype.",
                "Keep it in a buffer of fixed size, or pass it in and return it.",
                location,
            )


def _changes(model: Heap) -> Iterator[tuple[Any, Any, Any]]:
    """The name, the old value and the new value of each attribute or item of a changed object."""
    for key, after in model.changes().items():
        entries = _entries(after)
        yield from (
            (name, old, entries.get(name, Missing.UNBOUND))
            for name, old in _entries(model.before[key]).items()
        )


def _is_replaced(recorder: Recorder, old: Any, new: Any) -> bool:
    was_read = isinstance(old, Tensor) and recorder.has_met(old)
    return was_read and new is not old and new is not recorder.fake(old)


def _is_alike(old: Tensor, new: Any) -> bool:
    is_same_kind = isinstance(new, Tensor) and (new.dtype, new.dim()) == (old.dtype, old.dim())
    return is_same_kind and all(known(a == b) for a, b in zip(new.shape, old.shape, strict=True))


def _is_regrown_table(recorder: Recorder, old: Tensor, new: Any) -> bool:
    """Such as position codes that are computed again for a longer input. They remember no input's data."""
    inputs = recorder.inputs.keys() - recorder.held.keys()
    return isinstance(new, Tensor) and is_kept_or_rebuilt(
        recorder.node_of(new), recorder.node_of(old), inputs
    )


def forgotten_attributes(recorder: Recorder, model: Heap) -> list[str]:
    """Those that an eager call leaves changed for the next one, and that a program cannot keep."""
    return [
        name
        for name, old, new in _changes(model)
        if (isinstance(name, str) and _is_forgotten(old, new))
        or (_is_replaced(recorder, old, new) and not _is_alike(old, new))
    ]


def _is_forgotten(old: Any, new: Any) -> bool:
    if type(old) in (int, float):
        return isinstance(new, (Tensor, *SYMBOLIC)) or new not in (old, Missing.UNBOUND)
    return old is None and isinstance(new, (Tensor, *SYMBOLIC))


def _entries(contents: Contents) -> dict[Any, Any]:
    keys = contents.keys if isinstance(contents.keys, list) else range(len(contents.values))
    return dict(zip(keys, contents.values, strict=True))


def _result(recorder: Recorder, leaf: Any, replaced: set[Memory], location: Location | None) -> Any:
    if is_jagged(leaf):
        return _jagged_result(recorder, leaf, replaced, location)
    if isinstance(leaf, Tensor):
        view = recorder.view_of(leaf)
        if replaced & {view.memory, *view.memory.twins}:
            return recorder.node_of(leaf.clone())
        own = next((node for node, memory in recorder.inputs.items() if memory is view.memory), None)
        return own if own is not None and view.parent is None else recorder.node_of(leaf)
    if isinstance(leaf, SYMBOLIC):
        return recorder.graphs.number(formula(leaf))
    if isinstance(leaf, bool | int | float | str | None):
        return leaf
    if isinstance(leaf, GrowingList | Counted):
        problem = "cannot export a model that returns a list whose length depends on data."
        raise Refusal(problem, "Return torch.cat or torch.stack of it.", location)
    advice = "Return tensors and numbers in tuples, lists or dicts, or use torch.export.register_dataclass."
    raise Refusal(f"cannot export a model that returns a {type(leaf).__name__}.", advice, location)


def _jagged_result(
    recorder: Recorder, leaf: Tensor, replaced: set[Memory], location: Location | None
) -> fx.Node:
    rows, values = Jagged.of(leaf), stored_values(leaf)
    parts = [_result(recorder, part, replaced, location) for part in (values, rows.offsets, rows.lengths)]
    cached = [rows.cache.get(extreme) for extreme in ("min_seqlen", "max_seqlen")]
    extremes = [None if each is None else each.shape[0] for each in cached]
    like = recorder.world.tensor([rows.offsets.shape[0] - 1, *values.shape], values.dtype, values.device)
    return recorder.graphs.call(JAGGED, (*parts, rows.ragged_dim, *extremes), like)
