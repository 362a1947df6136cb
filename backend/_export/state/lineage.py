"""Follows a recorded tensor back to the inputs that its elements come from."""

from __future__ import annotations

import operator
from collections.abc import Collection
from typing import Any

import torch
from torch import fx

from latebind._export.ambient.unpredictable import is_source
from latebind._tracer.operators import BRANCH, READ_CLOCK
from latebind._tracer.pruning import FIRST_OPERAND, subgraphs

aten = torch.ops.aten
# These take only a dtype, a device or sizes from their first argument.
_FACTORIES = (
    *(aten.new_empty, aten.new_full, aten.new_ones, aten.new_zeros),
    *(aten.empty_like, aten.full_like, aten.ones_like, aten.zeros_like),
)


def is_kept_or_rebuilt(node: fx.Node, old: fx.Node, inputs: Collection[fx.Node]) -> bool:
    """Whether on each path it is `old` itself, or is made with no element of `old` or of `inputs`."""
    operands: dict[fx.Node, fx.Node] = {}
    pending, seen = [(node, False)], set()
    while pending:
        if (step := pending.pop()) in seen:
            continue
        seen.add(step)
        node, is_computed = step
        if node in inputs or (node is old and is_computed):
            return False
        if node in operands:
            pending.append((operands[node], is_computed))
        elif (sides := _sides(node, operands)) is not None:
            pending += [(side, is_computed) for side in sides]
        elif not isinstance(node.meta.get("val"), torch.SymInt | torch.SymBool):
            is_factory = getattr(node.target, "overloadpacket", None) in _FACTORIES
            pending += [(source, True) for source in node.all_input_nodes[is_factory:]]
    return True


def _sides(node: Any, operands: dict[fx.Node, fx.Node]) -> list[fx.Node] | None:
    """For a branch's result, what each side gives for it. Adds the sides' parameters to `operands`."""
    if node.target is not operator.getitem or node.args[0].target is not BRANCH:
        return None
    branch, position = node.args
    graphs: list[Any] = subgraphs(branch)
    for graph in graphs:
        operands.update(zip(graph.find_nodes(op="placeholder"), branch.args[FIRST_OPERAND:], strict=True))
    return [graph.output_node().args[0][position] for graph in graphs]


def is_same_in_every_call(node: fx.Node, variable: Collection[fx.Node]) -> bool:
    """Whether it is computed from none of the `variable` inputs, and from no clock or generator."""
    pending, seen = [node], set()
    while pending:
        if (node := pending.pop()) in seen:
            continue
        seen.add(node)
        is_draw = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        if node in variable or is_draw or node.target is READ_CLOCK or is_source(node):
            return False
        pending += [*node.all_input_nodes, *(inner for graph in subgraphs(node) for inner in graph.nodes)]
    return True
