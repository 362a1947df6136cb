"""Splits the joint graph into forward and backward, by a minimum cut over what must be saved.

Backward repeats whatever fuses into its own loops, selections included, so forward need not compact a
tensor only to save it. It never repeats a matrix product, a reduction or a random draw.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable

import torch
from torch.fx import GraphModule, Node

from latebind._capture.gradient_sums import scatter_into_sums
from latebind._torch_private import joint_graph
from latebind._torch_private.decompositions import OpOverload
from latebind._torch_private.symbols import estimate, is_late

_SELECTIONS = frozenset({"index", "masked_select", "nonzero"})
_CHEAP = """
    _to_copy _unsafe_index _unsafe_view arange cat clone constant_pad_nd embedding empty empty_like flip
    full full_like gather index_select lift_fresh_copy masked_fill new_full new_ones new_zeros ones
    ones_like repeat scalar_tensor segment_expand tril triu zeros zeros_like
"""
_FUSIBLE = _SELECTIONS | frozenset(_CHEAP.split())
_SOURCE, _SINK = "forward", "backward"


def partition(
    joint: GraphModule, num_fwd_outputs: int, expects_writes: bool
) -> tuple[GraphModule, GraphModule]:
    """With `expects_writes`, the caller may update in place any input or result that eager would not save."""
    joint.graph.eliminate_dead_code()
    scatter_into_sums(joint)
    joint.graph.eliminate_dead_code()
    nodes = [node for node in joint.graph.nodes if node.op != "output"]
    forward_results, backward_results = joint_graph.results(joint, num_fwd_outputs)
    at_risk = _at_risk(joint, forward_results, expects_writes)
    after_tangents = _reachable(filter(joint_graph.is_tangent, nodes), lambda node: node.users)
    for node in nodes:
        if is_random(node) and node not in after_tangents:
            joint_graph.keep_in_forward(node)
        if node.op == "call_function" and not node.users and node.is_impure():
            if node in after_tangents or (joint_graph.is_in_backward(node) and _name(node) == "copy_"):
                backward_results.append(node)
            else:
                joint_graph.keep_in_forward(node)
                forward_results.append(node)
    inputs = [node for node in nodes if node.op == "placeholder" and not joint_graph.is_tangent(node)]
    forward = _reachable([*inputs, *forward_results], lambda node: node.all_input_nodes)
    forward |= {user for node in forward for user in node.users if user.target is operator.getitem}
    needed = _reachable(backward_results, lambda node: node.all_input_nodes)
    saved = cheapest_cut(
        [node for node in nodes if node in needed],
        forward,
        backward_results,
        lambda node: saving_cost(node, is_copied=node in at_risk),
        is_repeatable,
    )
    return joint_graph.split(joint, saved, num_fwd_outputs, copied=at_risk.intersection(saved))


def _at_risk(joint: GraphModule, results: list[Node], expects_writes: bool) -> set[Node]:
    """The tensors that may hold other values by the time backward runs. Forward saves a copy of these."""
    tensors = [node for node in results if isinstance(node.meta.get("val"), torch.Tensor)]
    # Autograd would not notice a write through such a result, which is not its view of the saved tensor.
    behind_views = {base_of(node) for node in tensors if is_view(node) and base_of(node).op != "placeholder"}
    at_risk = joint_graph.overwritten_inputs(joint) | behind_views
    if expects_writes:
        inputs = joint.graph.find_nodes(op="placeholder")
        at_risk |= {node for node in (*inputs, *map(base_of, tensors)) if not _is_saved_by_eager(node)}
    return {node for node in at_risk if isinstance(node.meta.get("val"), torch.Tensor)}


def _is_saved_by_eager(node: Node) -> bool:
    readers = (user for user in node.users if not _name(user).startswith("sym_"))
    return any(
        _is_saved_by_eager(user) if is_view(user) else joint_graph.is_in_backward(user) for user in readers
    )


def base_of(node: Node) -> Node:
    return base_of(node.all_input_nodes[0]) if is_view(node) else node


def _reachable(starts: Iterable[Node], neighbours: Callable[[Node], Iterable[Node]]) -> set[Node]:
    found, pending = set(), list(starts)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending.extend(neighbours(node))
    return found


def cheapest_cut(
    needed: list[Node],
    forward: set[Node],
    results: list[Node],
    cost_of: Callable[[Node], int | None],
    may_repeat: Callable[[Node], bool],
) -> list[Node]:
    """Each forward value is an edge that costs its saving. Edges without a capacity cannot be cut."""
    import networkx  # type: ignore[import-untyped]  # slow to import, and inference never needs it

    network = networkx.DiGraph()
    network.add_nodes_from([_SOURCE, _SINK])
    for node in needed:
        if node not in forward:
            network.add_edges_from(((source, "out"), _SINK) for source in node.all_input_nodes)
            continue
        cost = cost_of(node)
        network.add_edge((node, "in"), (node, "out"), **({} if cost is None else {"capacity": cost}))
        if may_repeat(node):
            network.add_edges_from(((source, "out"), (node, "in")) for source in node.all_input_nodes)
        else:
            network.add_edge(_SOURCE, (node, "in"))
    network.add_edges_from(((node, "out"), _SINK) for node in results)
    _, (before, after) = networkx.minimum_cut(network, _SOURCE, _SINK)
    return [node for node in needed if (node, "in") in before and (node, "out") in after]


def _name(node: Node) -> str:
    return node.target.overloadpacket.__name__ if isinstance(node.target, OpOverload) else ""


def is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return is_view(node.all_input_nodes[0])
    return isinstance(node.target, OpOverload) and node.target.is_view


def is_random(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and torch.Tag.nondeterministic_seeded in node.target.tags


def _is_fusible(node: Node) -> bool:
    if not isinstance(node.target, OpOverload) or is_random(node):
        return False
    return node.target.is_view or torch.Tag.pointwise in node.target.tags or _name(node) in _FUSIBLE


def decides_a_size(node: Node) -> bool:
    """Whether this is a selection's mask. Computed again it could round to another count."""
    value = node.meta.get("val")
    is_mask = isinstance(value, torch.Tensor) and value.dtype in (torch.bool, torch.uint8)
    return any(
        decides_a_size(user)
        if is_view(user)
        else _name(user) == "nonzero" or (is_mask and _name(user) in _SELECTIONS)
        for user in node.users
    )


def is_repeatable(node: Node) -> bool:
    if node.op == "placeholder":
        return False
    if node.op == "get_attr" or node.target is operator.getitem or is_view(node):
        return True
    if isinstance(node.meta.get("val"), (torch.SymInt, torch.SymFloat, torch.SymBool, int, float)):
        return not any(isinstance(source.meta.get("val"), torch.Tensor) for source in node.all_input_nodes)
    return _is_fusible(node) and not decides_a_size(node)


def saving_cost(node: Node, is_copied: bool) -> int | None:
    """Roughly the bytes moved, or None for a value that cannot be saved."""
    cost = _storing_cost(node)
    return cost + 2 * _bytes(node.meta["val"]) if is_copied and cost is not None else cost


def _storing_cost(node: Node) -> int | None:
    value = node.meta.get("val")
    if not isinstance(value, torch.Tensor):
        is_number = isinstance(value, (torch.SymInt, torch.SymFloat, torch.SymBool))
        return 1 if node.op == "placeholder" or (is_number and not is_repeatable(node)) else None
    if node.op == "placeholder":
        return 1
    if node.op == "get_attr" or is_view(node):
        return None
    size = _bytes(value)
    is_stored_anyway = not _is_fusible(node) or any(_needs_memory(user) for user in node.users)
    return size if is_stored_anyway else size * (8 if is_late(value) else 2)


def _bytes(value: torch.Tensor) -> int:
    return 2 + math.prod(map(estimate, value.shape)) * value.element_size()


def _needs_memory(user: Node) -> bool:
    if is_view(user):
        return any(map(_needs_memory, user.users))
    return user.op == "output" or _name(user) in ("addmm", "bmm", "convolution", "mm")
