"""Adds results, operands and carried values to a branch or a loop that has been recorded."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from latebind._torch_private.symbols import tree_leaves
from latebind._tracer.graphs import Graphs
from latebind._tracer.pruning import FIRST_OPERAND, subgraphs


def results_of(graph: fx.Graph) -> list[Any]:
    return tree_leaves(graph.output_node().args)


def constant_before(user: fx.Node, like: Tensor, value: int) -> fx.Node:
    """A tensor of fixed shape, filled with the value."""
    with user.graph.inserting_before(user):
        options: Any = {"dtype": like.dtype, "device": like.device}
        node = user.graph.call_function(torch.ops.aten.full.default, (list(like.shape), value), options)
    node.meta.update(val=like, stack_trace=user.meta.get("stack_trace", ""))
    return node


def add_result(branch: fx.Node, of_sides: Sequence[fx.Node], value: Tensor) -> fx.Node:
    for graph, result in zip(subgraphs(branch), of_sides, strict=True):
        graph.output_node().args = ((*results_of(graph), result),)
    return _new_item(branch, value)


def add_operand(graphs: Graphs, region: fx.Node, operand: fx.Node) -> dict[fx.Graph, fx.Node]:
    """Returns its placeholder in each subgraph."""
    params = {}
    for graph in subgraphs(region):
        inner = graphs.closed[graph]
        if operand not in inner.captured:
            inner.captured[operand] = inner.placeholder(operand.name, operand.meta["val"])
        params[graph] = inner.captured[operand]
    if operand not in region.args[FIRST_OPERAND + _carried_count(region) :]:
        region.args = (*region.args, operand)
    return params


def add_carried(
    graphs: Graphs, loop: Any, initial: fx.Node, inside: Tensor, after: Tensor
) -> tuple[fx.Node, fx.Node]:
    """Returns it in the body and after the loop. The body hands it on as it is, until `hand_on` is called."""
    (body,), count = subgraphs(loop), loop.args[2]
    param = graphs.closed[body].placeholder("carried", inside)
    body.find_nodes(op="placeholder")[count - 1].append(param)
    *carried, goes_on = results_of(body)
    body.output_node().args = ((*carried, param, goes_on),)
    end = FIRST_OPERAND + count
    loop.args = (*loop.args[:2], count + 1, *loop.args[FIRST_OPERAND:end], initial, *loop.args[end:])
    return param, _new_item(loop, after)


def hand_on(param: fx.Node, following: fx.Node) -> None:
    """Sets what a carried value is in the next step."""
    results = results_of(param.graph)
    results[param.graph.find_nodes(op="placeholder").index(param)] = following
    param.graph.output_node().args = (tuple(results),)


def _carried_count(region: Any) -> int:
    return region.args[2] if isinstance(region.args[2], int) else 0


def _new_item(region: fx.Node, value: Tensor) -> fx.Node:
    with region.graph.inserting_after(region):
        item = region.graph.call_function(operator.getitem, (region, len(region.meta["val"])))
    region.meta["val"] = (*region.meta["val"], value)
    item.meta.update(val=value, stack_trace=region.meta["stack_trace"])
    return item
