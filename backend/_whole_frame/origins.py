"""Works out, as the graph runs, whether a branch's or a loop's result is one of the inputs, unchanged.

A region hands on a copy. Eager hands on the tensor itself, which may be a weight that an optimiser holds.
"""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, fx

from latebind._gradients.activity import is_region
from latebind._tracer import region_editing
from latebind._tracer.graphs import Graphs
from latebind._tracer.operators import LOOP
from latebind._tracer.pruning import FIRST_OPERAND, subgraphs
from latebind._tracer.region_editing import results_of

NO_INPUT = -1
# An input's number or NO_INPUT, or else a tensor that holds one of those.
Origin = int | fx.Node


class Origins:
    def __init__(self, graphs: Graphs, numbers: Mapping[Any, int]) -> None:
        """`numbers` has that of each input, by the node that holds its last contents."""
        self._graphs, self._known = graphs, dict[fx.Node, Origin](numbers)
        self._owners: dict[fx.Graph, Any] = {}  # the branch or the loop of each subgraph
        self._finals: dict[Origin, fx.Node] = {}  # each carried origin, after its loop

    def of(self, node: Any) -> Origin:
        if node not in self._known:
            if node.op == "placeholder" and node.graph in self._owners:
                self._known[node] = self._of_parameter(node, self._owners[node.graph])
            elif node.target is operator.getitem and is_region(node.args[0]):
                self._known[node] = self._of_result(*node.args)
        return self._known.get(node, NO_INPUT)

    def _of_result(self, region: Any, position: int) -> Origin:
        graphs = subgraphs(region)
        self._owners |= dict.fromkeys(graphs, region)
        if region.target is LOOP:
            return self._finals[self.of(graphs[0].find_nodes(op="placeholder")[position])]
        first, second = origins = [self.of(results_of(graph)[position]) for graph in graphs]
        if isinstance(first, int) and first == second:
            return first
        nodes = [self._as_node(x, graph.output_node()) for x, graph in zip(origins, graphs, strict=True)]
        return region_editing.add_result(region, nodes, self._like())

    def _of_parameter(self, param: fx.Node, region: Any) -> Origin:
        position = param.graph.find_nodes(op="placeholder").index(param)
        outer = self.of(region.args[FIRST_OPERAND + position])
        if region.target is not LOOP or position >= region.args[2]:
            if isinstance(outer, int):
                return outer
            return region_editing.add_operand(self._graphs, region, outer)[param.graph]
        initial = self._as_node(outer, region)
        carried, final = region_editing.add_carried(self._graphs, region, initial, self._like(), self._like())
        self._known[param], self._finals[carried] = carried, final
        following = self.of(results_of(param.graph)[position])
        region_editing.hand_on(carried, self._as_node(following, param.graph.output_node()))
        return carried

    def _as_node(self, origin: Origin, user: fx.Node) -> fx.Node:
        return (
            region_editing.constant_before(user, self._like(), origin) if isinstance(origin, int) else origin
        )

    def _like(self) -> Tensor:
        return self._graphs.fake_env.tensor((), torch.int64, torch.device("cpu"))
