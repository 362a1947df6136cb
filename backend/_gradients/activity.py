"""Finds the nodes whose values may depend, in a way that has a gradient, on some inputs."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import fx

from latebind._gradients.recording import CALL, has_gradient
from latebind._torch_private.schemas import OpOverload
from latebind._torch_private.symbols import tree_leaves
from latebind._tracer.operators import BRANCH, LOOP
from latebind._tracer.pruning import FIRST_OPERAND, subgraphs
from latebind._tracer.region_editing import results_of


def active_nodes(graph: fx.Graph, sources: Iterable[fx.Node]) -> set[fx.Node]:
    active = set(sources)
    _spread(graph, active)
    return active


def is_region(node: Any) -> bool:
    return node.target in (BRANCH, LOOP)


def _spread(graph: fx.Graph, active: set[fx.Node]) -> None:
    for node in graph.nodes:
        if is_region(node):
            _spread_through_region(node, active)
        elif any(x in active for x in _differentiable_operands(node)):
            active.add(node)


def _differentiable_operands(node: fx.Node) -> list[fx.Node]:
    if node.op != "call_function" or not any(map(has_gradient, tree_leaves(node.meta["val"]))):
        return []
    call = node.meta.get(CALL)
    target = call.target if call else node.target
    if isinstance(target, OpOverload):
        name = target.overloadpacket.__name__
        if target is torch.ops.aten.detach.default or name.endswith("_like") or name.startswith("new_"):
            return []
    if target is operator.getitem and is_region(node.args[0]):
        return []
    return call.operands if call else node.all_input_nodes


def _spread_through_region(node: Any, active: set[fx.Node]) -> None:
    for graph in subgraphs(node):
        params, results = graph.find_nodes(op="placeholder"), results_of(graph)
        carried = params[: node.args[2]] if node.target is LOOP else []
        active.update(x for x, y in zip(params, node.args[FIRST_OPERAND:], strict=True) if y in active)
        _spread(graph, active)
        while more := {x for x, y in zip(carried, results, strict=False) if y in active} - active:
            active.update(more)
            _spread(graph, active)
        active.update(user for user in node.users if (carried or results)[user.args[1]] in active)
        if not active.isdisjoint(node.users):
            active.add(node)
