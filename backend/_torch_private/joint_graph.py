"""AOTAutograd's conventions for the graph that holds both forward and backward."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch._functorch import partitioners
from torch._functorch._aot_autograd.descriptors import InputMutationAOTOutput
from torch.fx import GraphModule, Node

from latebind._torch_private.symbols import tree_leaves


def is_tangent(node: Node) -> bool:
    return partitioners._is_tangent(node)


def is_in_backward(node: Node) -> bool:
    return node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")


def keep_in_forward(node: Node) -> None:
    """Otherwise an effect is repeated in backward if its operands happen to be there."""
    node.meta["partitioner_tag"] = "must_be_in_forward"


def results(joint: GraphModule, forward_count: int) -> tuple[list[Node], list[Node]]:
    """What forward returns, and what backward does."""
    values = tree_leaves(joint.graph.output_node().args)
    forward, backward = values[:forward_count], values[forward_count:]
    return [v for v in forward if isinstance(v, Node)], [v for v in backward if isinstance(v, Node)]


def overwritten_inputs(joint: GraphModule) -> set[Node]:
    """The inputs that hold other values by the time backward runs."""
    outputs = joint.graph.output_node().meta.get("desc", ())
    afterwards = [output.mutated_input for output in outputs if isinstance(output, InputMutationAOTOutput)]
    inputs = {
        node for node in joint.graph.find_nodes(op="placeholder") if node.meta.get("desc") in afterwards
    }
    copies = joint.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    return inputs | {copy.args[0] for copy in copies}


def split(
    joint: GraphModule, saved: Iterable[Node], forward_count: int, copied: Iterable[Node]
) -> tuple[GraphModule, GraphModule]:
    """Forward and backward. Of the saved tensors, those in `copied` are saved in memory of their own."""
    numbers: list[Node] = []
    tensors: list[Node] = []
    for node in saved:
        (numbers if partitioners.is_sym_node(node) else tensors).append(node)
    forward, backward = partitioners._extract_fwd_bwd_modules(
        joint, tensors, saved_sym_nodes=numbers, num_fwd_outputs=forward_count
    )
    _save_copies(forward, backward, {node.name for node in copied}, forward_count)
    return forward, backward


def _save_copies(forward: GraphModule, backward: GraphModule, names: set[str], forward_count: int) -> None:
    graph, output = forward.graph, forward.graph.output_node()
    outputs = tree_leaves(output.args)
    receivers = {node.name: node for node in backward.graph.find_nodes(op="placeholder")}
    # Before the graph's own writes to its inputs, which end it.
    writes = graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    for position, node in enumerate(outputs[forward_count:], forward_count):
        if node.name in names:
            with graph.inserting_before(next((each for each in writes if each > node), output)):
                outputs[position] = graph.call_function(torch.ops.aten.clone.default, (node,))
            with node.meta["val"].fake_mode:
                outputs[position].meta["val"] = receivers[node.name].meta["val"] = node.meta["val"].clone()
    output.args = (tuple(outputs),)
    forward.recompile()
