"""Removes what a recorded graph does not need: nodes, and the results and operands of regions."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import fx

from latebind._torch_private.schemas import OpOverload, returns_nothing
from latebind._tracer.operators import BRANCH, JAGGED_PARTS, LOOP

FIRST_OPERAND = 3  # of both region operators


def subgraphs(node: fx.Node) -> list[fx.Graph]:
    return [source.meta["graph"] for source in node.all_input_nodes if source.op == "get_attr"]


def has_effect(node: fx.Node) -> bool:
    """Random operators count, because they advance the generator."""
    if isinstance(node.target, OpOverload):
        is_kept = node.target in (torch.ops.aten.copy_.default, JAGGED_PARTS)
        return (
            is_kept or returns_nothing(node.target) or torch.Tag.nondeterministic_seeded in node.target.tags
        )
    return any(has_effect(inner) for graph in subgraphs(node) for inner in graph.nodes)


def prune(graph: fx.Graph) -> None:
    for node in reversed(graph.nodes):
        if node.op in ("placeholder", "output"):
            continue
        if not node.users and not has_effect(node):
            graph.erase_node(node)
        elif node.target in (BRANCH, LOOP):
            _prune_region(node)


def _prune_region(node: Any) -> None:
    graphs = subgraphs(node)
    # A saved operator needs at least one result.
    kept = {user.args[1] for user in node.users} or {0}
    carried = node.args[2] if node.target is LOOP else 0
    if carried:
        kept = _needed_by_loop(graphs[0], kept, carried)
    order = sorted(kept)
    for graph in graphs:
        results: Any = graph.output_node().args[0]
        graph.output_node().args = ((*(results[n] for n in order), *results[len(node.meta["val"]) :]),)
        prune(graph)
    node.meta["val"] = tuple(node.meta["val"][n] for n in order)
    for user in list(node.users):
        assert user.target is operator.getitem
        user.args = (node, order.index(user.args[1]))
    operands = []
    for position, params in enumerate(
        zip(*(graph.find_nodes(op="placeholder") for graph in graphs), strict=True)
    ):
        if (position < carried and position in kept) or any(param.users for param in params):
            operands.append(node.args[FIRST_OPERAND + position])
        else:
            for param in params:
                param.graph.erase_node(param)
    node.args = (*node.args[:2], len(order) if carried else node.args[2], *operands)


def _needed_by_loop(body: fx.Graph, kept: set[int], carried: int) -> set[int]:
    results: Any = body.output_node().args[0]
    params = body.find_nodes(op="placeholder")[:carried]
    roots = [results[-1], *filter(has_effect, body.nodes)]
    while True:
        reached = ancestors([*roots, *(results[n] for n in kept)])
        needed = kept | {n for n, param in enumerate(params) if param in reached}
        if needed == kept:
            return kept
        kept = needed


def ancestors(nodes: Iterable[fx.Node], beyond: Callable[[fx.Node], bool] = lambda _: True) -> set[fx.Node]:
    """These nodes and those that they read, except what lies behind a node that `beyond` rejects."""
    reached, pending = set(), list(nodes)
    while pending:
        if (node := pending.pop()) not in reached:
            reached.add(node)
            pending += node.all_input_nodes if beyond(node) else []
    return reached
