"""Scatters a gradient straight into the sum that it is a part of.

Autograd gives each gather's gradient a tensor of zeros to itself, and then adds those tensors up.
Only backward is rewritten, since the order of a user's own additions decides how they round.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import GraphModule, Node

from latebind._torch_private import joint_graph
from latebind._torch_private.symbols import are_the_same, tree_leaves

aten = torch.ops.aten
_ZEROS = (aten.new_zeros.default, aten.zeros.default)


def scatter_into_sums(joint: GraphModule) -> None:
    for total in joint.graph.find_nodes(op="call_function", target=aten.add.Tensor):
        if not joint_graph.is_in_backward(total) or total.kwargs or len(total.all_input_nodes) != 2:
            continue
        first, second = total.all_input_nodes
        for scattered, rest in ((first, second), (second, first)):
            start = _scatter_into_zeros(scattered)
            if start is not None and rest < start and _are_alike(total, scattered, rest):
                start.update_arg(0, rest)
                total.replace_all_uses_with(scattered)
                joint.graph.erase_node(total)
                break


def _scatter_into_zeros(node: Any) -> Node | None:
    """The first of a chain of scatters that add to zeros, if `node` ends one that nothing else reads."""
    accumulates = node.target is aten.index_put.default and node.args[3:] == (True,)
    adds = accumulates or node.target in (aten.index_add.default, aten.scatter_add.default)
    if not (adds and len(node.users) == 1 and joint_graph.is_in_backward(node)):
        return None
    base = node.args[0]
    if base in tree_leaves((node.args[1:], node.kwargs)):
        return None
    return node if base.target in _ZEROS else _scatter_into_zeros(base)


def _are_alike(*nodes: Node) -> bool:
    values: list[Any] = [node.meta.get("val") for node in nodes]
    if not all(isinstance(each, torch.Tensor) and each.layout == torch.strided for each in values):
        return False
    first, *others = values
    # A narrow sum would round after each update.
    return first.dtype in (torch.float32, torch.float64) and all(
        (each.dtype, each.device) == (first.dtype, first.device)
        and are_the_same((*each.shape, *each.stride()), (*first.shape, *first.stride()))
        for each in others
    )
