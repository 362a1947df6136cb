"""Ends the graph of a traced frame: its results, its writes to inputs, and what its gradient needs."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from latebind._capture.partition import base_of
from latebind._export.inputs import Inputs
from latebind._export.relabelling import Relabelling
from latebind._gradients import joint
from latebind._gradients.activity import active_nodes
from latebind._torch_private import tensor_kinds
from latebind._torch_private.fake_tensors import SYMBOLIC, formula, own_attributes, symbols_in
from latebind._torch_private.symbols import tree_flatten
from latebind._tracer.graphs import as_module
from latebind._tracer.interface import Memory, Uncertain
from latebind._tracer.pruning import prune
from latebind._tracer.view_tracking import View
from latebind._whole_frame.effects import refusal
from latebind._whole_frame.mode import FrameRecorder
from latebind._whole_frame.origins import Origins
from latebind._whole_frame.rebuilding import Make, Scope

aten = torch.ops.aten


@dataclass(frozen=True)
class Graphs:
    """Inputs and results are given by position. Forward returns `count` results, then what backward takes."""

    forward: fx.GraphModule
    backward: fx.GraphModule | None
    all_inputs: list[fx.Node]  # with those that the program only asked about
    placeholders: list[fx.Node]
    count: int
    sources: list[int]  # the inputs that may get a gradient
    differentiable: list[int]
    weights: list[int]
    with_gaps: list[int]  # the inputs that have to be made contiguous
    floats: list[int]  # those that are Python's floats, which the graph takes as tensors
    updated: list[int]  # those that the graph writes to
    # The inputs that the caller writes to, each with the result that has its new value.
    assigned: dict[int, int]


class Outputs:
    def __init__(self, recorder: FrameRecorder, names: Collection[str]) -> None:
        self._recorder, self._names = recorder, names
        self._results: dict[Any, int] = {}
        self._tensors: list[Tensor] = []
        self._makes: list[Make] = []  # one for each of them, once all are known
        self._owners: dict[fx.Node, Memory] = {}  # by each node whose memory is returned
        self._copies: dict[tuple[fx.Node, Memory], fx.Node] = {}
        self._with_gradient: set[fx.Node] = set()

    def add(self, value: Any) -> Make:
        """For a fake tensor or a symbolic number."""
        recorder = self._recorder
        if not isinstance(value, Tensor):
            number = recorder.graphs.number(formula(value))
            return self._result(number) if isinstance(number, fx.Node) else lambda scope: number
        if any(name in self._names for name in own_attributes(value)):
            raise refusal("sets an attribute of a tensor")
        view = recorder.view_of(value)
        recorder.strides.read(view.memory, view.made_by)
        self._tensors.append(value)
        return functools.partial(self._make, len(self._tensors) - 1, self._makes)

    @staticmethod
    def _make(position: int, makes: list[Make], scope: Scope) -> Any:
        return makes[position](scope)

    def _choose_results(self, existing: Callable[[Any], Make]) -> None:
        """Tensors that share memory are taken as views after the call, so that autograd knows of that."""
        recorder = self._recorder
        inputs = {recorder.inputs[node]: tensor for node, tensor in recorder.held.items()}
        sharers = collections.Counter(recorder.view_of(tensor).memory for tensor in self._tensors)
        for tensor in self._tensors:
            view = recorder.view_of(tensor)
            if view.memory in inputs:
                make = self._view(view, existing(inputs[view.memory]))
                is_detached = view.like.requires_grad and not tensor.requires_grad
                self._makes.append(self._view_by(Tensor.detach, make) if is_detached else make)
            elif recorder.follows_gradients and sharers[view.memory] > 1:
                self._makes.append(self._view(view, self._tensor(view.memory.contents, tensor)))
            else:
                self._makes.append(self._tensor(recorder.node_of(tensor), tensor))
        origins = Origins(recorder.graphs, {memory.contents: n for n, memory in enumerate(inputs)})
        for n, tensor in enumerate(self._tensors):
            memory = (view := recorder.view_of(tensor)).memory
            candidates = {
                k: existing(x) for k, (each, x) in enumerate(inputs.items()) if each in memory.may_alias
            }
            if (
                candidates
                and memory not in inputs
                and isinstance(origin := origins.of(memory.contents), fx.Node)
            ):
                chosen = self.add(recorder.tensor_for(origin).item())
                views = {k: self._view(view, make) for k, make in candidates.items()}
                self._makes[n] = functools.partial(_either, chosen, views, self._makes[n])

    def _tensor(self, node: Any, tensor: Tensor) -> Make:
        if isinstance(node, Uncertain):
            raise node.refusal()
        # The recorder gives a copy its original's node, since a graph's values never change.
        memory, base = self._recorder.view_of(tensor).memory, base_of(node)
        if base.op == "placeholder" or self._owners.setdefault(base, memory) is not memory:
            if (node, memory) not in self._copies:
                self._copies[node, memory] = self._recorder.graphs.call(
                    aten.clone.default, [node], node.meta["val"]
                )
                self._owners[self._copies[node, memory]] = memory
            node = self._copies[node, memory]
        if tensor.requires_grad:
            self._with_gradient.add(node)
        return self._result(node)

    def _view(self, view: View, base: Make) -> Make:
        if view.parent is None:
            return base
        make = self._view_by(view.op, self._view(view.parent, base), *view.args, **view.kwargs)
        return make if view.index is None else self._view_by(operator.getitem, make, view.index)

    def _view_by(self, op: Any, parent: Make, *args: Any, **kwargs: Any) -> Make:
        leaves, structure = tree_flatten((args, kwargs))
        numbers = {n: self.add(x) for n, x in enumerate(leaves) if isinstance(x, SYMBOLIC)}
        constants = [None if n in numbers else x for n, x in enumerate(leaves)]

        def make(scope: Scope) -> Any:
            given = [numbers[n](scope) if n in numbers else x for n, x in enumerate(constants)]
            rest, options = structure.unflatten(given)
            return op(parent(scope), *rest, **options)

        return make

    def _result(self, node: fx.Node) -> Make:
        position = self._results.setdefault(node, len(self._results))
        return lambda scope: scope.results[position]

    def finish(
        self,
        inputs: Inputs,
        existing: Callable[[Any], Make],
        expects_writes: bool,
        as_program: Callable[[], contextlib.AbstractContextManager[Any]],
    ) -> Graphs:
        recorder, graph = self._recorder, self._recorder.graphs.root.graph
        self._choose_results(existing)
        written = self._written()
        with_gaps = {node for node, tensor in recorder.held.items() if recorder.orders[id(tensor)] is None}
        if with_gaps & recorder.strides.needed.keys():
            raise refusal("depends on the strides of a tensor with gaps")
        sources = [node for node, tensor in recorder.held.items() if tensor.requires_grad]
        active = active_nodes(graph, sources) if recorder.follows_gradients else set()
        self._with_gradient |= {new for old, new in written.items() if old.meta["val"].requires_grad}
        self._with_gradient &= active
        # Autograd has to see a write, and forward would overwrite what it saves.
        by_caller = {old: new for old, new in written.items() if self._with_gradient or old in with_gaps}
        for old, new in written.items():
            if old in by_caller:
                self._result(new)
            else:
                recorder.graphs.call(aten.copy_.default, (old, new), old.meta["val"])
        output, backward = graph.output(tuple(self._results)), None
        if differentiable := [node for node in self._results if node in self._with_gradient]:
            may_change = functools.partial(self._may_change, written, expects_writes)
            backward = joint.differentiate(recorder, active, sources, differentiable, may_change, as_program)
            output.args = ((*self._results, *backward.saved),)
        all_inputs, sources = graph.find_nodes(op="placeholder"), backward.sources if backward else []
        graphs = [graph, backward.graph] if backward else [graph]
        forward, *others = _finished(graphs, inputs, kept=[*written, *sources])
        placeholders = graph.find_nodes(op="placeholder")

        def positions(nodes: Collection[fx.Node]) -> list[int]:
            return [n for n, node in enumerate(placeholders) if node in nodes]

        weights = {x for x, tensor in recorder.held.items() if isinstance(tensor, torch.nn.Parameter)}
        return Graphs(
            forward=forward,
            backward=others[0] if others else None,
            all_inputs=all_inputs,
            placeholders=placeholders,
            count=len(self._results),
            sources=list(map(placeholders.index, sources)),
            differentiable=[self._results[node] for node in differentiable],
            weights=[] if backward else positions(weights - written.keys()),
            with_gaps=positions(with_gaps),
            floats=positions([x for x in inputs.placeholders if x in recorder.inputs]),
            updated=positions(written.keys() - by_caller.keys()),
            assigned={placeholders.index(old): self._results[new] for old, new in by_caller.items()},
        )

    def _may_change(
        self, written: Collection[fx.Node], expects_writes: bool, node: fx.Node, is_saved_by_eager: bool
    ) -> bool:
        """Whether a tensor may be written to between forward and backward, where eager would allow that."""
        if node not in self._recorder.held:
            return node in self._owners
        is_weight = isinstance(self._recorder.held[node], torch.nn.Parameter)
        return node in written or (expects_writes and not (is_saved_by_eager or is_weight))

    def _written(self) -> dict[fx.Node, fx.Node]:
        """The last contents of each input that has been written to."""
        written = {}
        for node, memory in self._recorder.inputs.items():
            self._recorder.strides.read(memory)
            if isinstance(memory.contents, Uncertain):
                raise memory.contents.refusal()
            memory.was_written = memory.contents is not node
            if memory.was_written:
                written[node] = memory.contents
        return written


def _either(chosen: Make, inputs: Mapping[int, Make], result: Make, scope: Scope) -> Any:
    return inputs.get(chosen(scope), result)(scope)


def _finished(graphs: list[fx.Graph], inputs: Inputs, kept: Collection[fx.Node]) -> list[fx.GraphModule]:
    """As lowering takes them. The first loses the inputs that it has no use for, except those `kept`."""
    for graph in graphs:
        joint.remove_marks(graph)
        prune(graph)
    for node in graphs[0].find_nodes(op="placeholder"):
        # Lowering may need a size that only this input gives.
        if not (node.users or node in kept or symbols_in(node.meta["val"])):
            graphs[0].erase_node(node)
    labels = Relabelling({symbol: (each.declared.low, None) for symbol, each in inputs.symbols.items()})
    with tensor_kinds.real_tensors():
        return [labels.module(as_module(graph, itertools.count())) for graph in graphs]
