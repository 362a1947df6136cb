"""Ends the traced graph: what it writes back to its inputs, and what it returns."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, fx

from latebind._control_flow.merge.growing_list import GrowingList
from latebind._control_flow.runtime.sequences import Counted
from latebind._export.ambient import unpredictable
from latebind._torch_private.fake_tensors import SYMBOLIC, formula
from latebind._torch_private.jagged import Jagged, is_jagged, stored_values
from latebind._torch_private.programs import TreeSpec
from latebind._torch_private.symbols import is_late, tree_flatten
from latebind._tracer.interface import Memory, Uncertain
from latebind._tracer.interruptions import Refusal
from latebind._tracer.operators import ASSIGN, JAGGED
from latebind._tracer.recorder import Recorder
from latebind.lowering.errors import Location

aten = torch.ops.aten


def finish(
    recorder: Recorder, result: Any, assigned: Mapping[Memory, Tensor], location: Location | None
) -> TreeSpec:
    """`assigned` has the tensors that take the place of inputs in the next call.

    `location` is the model's, for errors that no one line of it is to blame for.
    """
    leaves, spec = tree_flatten(result)
    unpredictable.refuse_if_among(leaves)
    new_values = {memory: recorder.node_of(value.clone()) for memory, value in assigned.items()}
    results = [_result(recorder, leaf, set(assigned), location) for leaf in leaves]
    for node, memory in recorder.inputs.items():
        recorder.strides.read(memory)
        contents = new_values.get(memory, memory.contents)
        if isinstance(contents, Uncertain):
            raise contents.refusal()
        memory.was_written = contents is not node
        if memory.was_written and node in recorder.held and is_late(node.meta["val"]):
            recorder.graphs.call(ASSIGN, (node, contents), None)
        elif memory.was_written:
            recorder.graphs.call(aten.copy_.default, (node, contents), node.meta["val"])
    recorder.graphs.root.graph.output(tuple(results))
    return spec


def _result(recorder: Recorder, leaf: Any, replaced: set[Memory], location: Location | None) -> Any:
    if is_jagged(leaf):
        return _jagged_result(recorder, leaf, replaced, location)
    if isinstance(leaf, Tensor):
        view = recorder.view_of(leaf)
        if replaced & {view.memory, *view.memory.may_alias}:
            return recorder.node_of(leaf.clone())
        recorder.strides.read(view.memory, view.made_by)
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
    like = recorder.fake_env.tensor([rows.offsets.shape[0] - 1, *values.shape], values.dtype, values.device)
    return recorder.graphs.call(JAGGED, (*parts, rows.ragged_dim, *extremes), like)
