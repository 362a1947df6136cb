"""Lets a branch of `cond` or the body of `while_loop` return its operands, or views of them."""

from __future__ import annotations

from typing import Any

import torch
from torch._dynamo.variables import higher_order_ops
from torch.fx import Graph, Node

from latebind._torch_private.patches.gate import Hook, intercept
from latebind._torch_private.patches.shapes.late_guards import inside_region


def install() -> None:
    intercept(higher_order_ops, "speculate_subgraph", _speculate_subgraph)


def _speculate_subgraph(original: Hook, *args: Any, **kwargs: Any) -> Any:
    target = kwargs.get("source_target")
    if target not in (torch.ops.higher_order.cond, torch.ops.higher_order.while_loop):
        return original(*args, **kwargs)
    with inside_region():
        traced = original(*args, **{**kwargs, "supports_aliasing": True})
    # The branches of a cond must agree on a layout; a loop must keep the one it was given.
    is_branch = target is torch.ops.higher_order.cond
    _copy_results(traced[1], torch.contiguous_format if is_branch else torch.preserve_format)
    return traced


def _copy_results(graph: Graph, layout: torch.memory_format) -> None:
    def copy(result: Node) -> Node:
        if not isinstance(result.meta.get("example_value"), torch.Tensor):
            return result
        node = graph.call_function(torch.clone, (result,), {"memory_format": layout})
        node.meta = {key: result.meta[key] for key in ("example_value", "stack_trace") if key in result.meta}
        return node

    output = graph.output_node()
    with graph.inserting_before(output):
        output.args = torch.fx.map_arg(output.args, copy)
