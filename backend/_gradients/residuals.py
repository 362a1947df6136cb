"""Gives a backward region the forward values that it reads: saved ones, and others computed again."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor, fx

from latebind._capture import partition
from latebind._gradients.activity import is_region
from latebind._gradients.recording import IN_CHECKPOINT
from latebind._torch_private.schemas import OpOverload
from latebind._tracer.graphs import Graphs, Region
from latebind._tracer.pruning import ancestors, has_effect, prune

aten = torch.ops.aten
# How much more it counts to save what the program asked not to keep.
_CHECKPOINT_WEIGHT = 1024


def supply(
    graphs: Graphs,
    copied: Collection[fx.Node],
    restore: Callable[[Sequence[fx.Node]], Sequence[fx.Node]],
) -> None:
    """For the current region, whose results are set.

    `restore` takes the forward nodes that have to be saved, and gives a node of this region for each.
    `copied` are those that cost a copy to save.
    """
    region = graphs.region
    assert region.forward is not None
    prune(region.graph)
    region.numbers.clear()
    region.graph.inserting_before(region.graph.output_node())
    body = [node for node in region.graph.nodes if node.op != "placeholder"]
    wanted = [node for node, stand_in in region.wanted.items() if stand_in.users]
    operands = set(region.forward.captured.values())
    reached = ancestors(wanted)
    needed = [node for node in region.forward.graph.nodes if node in reached]

    def cost(node: fx.Node) -> int | None:
        plain = partition.saving_cost(node, node in copied) if _can_save(node) else None
        return plain and plain * (_CHECKPOINT_WEIGHT if node.meta.get(IN_CHECKPOINT) else 1)

    cut = partition.cheapest_cut(needed, reached, wanted, cost, _may_repeat)
    saved = [node for node in cut if node not in operands]
    own = dict(zip(saved, restore(saved), strict=True))
    numbers = [new for old, new in own.items() if not isinstance(old.meta["val"], Tensor)]
    repeated = ancestors(wanted, beyond=lambda node: node not in own and node not in operands)
    for node in (each for each in needed if each in repeated and each not in own):
        is_operand = node in operands
        own[node] = graphs.local(node) if is_operand else region.graph.node_copy(node, own.__getitem__)
    for node, stand_in in region.wanted.items():
        if stand_in.users:
            stand_in.replace_all_uses_with(own[node])
        region.graph.erase_node(stand_in)
    _place_before_first_use(region, [*numbers, *body])


def _can_save(node: fx.Node) -> bool:
    """Any other number is computed again from the tensor that it was read from."""
    return isinstance(node.meta.get("val"), Tensor | torch.SymInt) or node.op == "placeholder"


def _may_repeat(node: fx.Node) -> bool:
    if node.target is aten._local_scalar_dense.default:
        return True
    if node.meta.get(IN_CHECKPOINT) and isinstance(node.target, OpOverload):
        return not (has_effect(node) or partition.decides_a_size(node))
    return not is_region(node) and partition.is_repeatable(node)


def _place_before_first_use(region: Region, roots: Sequence[fx.Node]) -> None:
    """What is computed again then takes memory only from when it is needed."""
    placed = dict.fromkeys(region.graph.find_nodes(op="placeholder"))
    for root in roots:
        pending = [root]
        while pending:
            missing = [node for node in pending[-1].all_input_nodes if node not in placed]
            if missing:
                pending += reversed(missing)
            else:
                placed.setdefault(pending.pop())
    output = region.graph.output_node()
    for node in placed:
        if node is not output:
            output.prepend(node)
    for node in reversed([each for each in region.graph.nodes if each not in placed]):
        region.graph.erase_node(node)
