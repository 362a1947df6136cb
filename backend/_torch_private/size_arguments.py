"""Dynamo passes each dynamic size as an argument of its own, at a few microseconds a call for each.

It reads the arguments off the graph's placeholders after the backend has run, so those that a
tensor argument already gives can be removed.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch._dynamo.source import TensorProperty, TensorPropertySource
from torch.fx import GraphModule


def drop_size_arguments(module: GraphModule, example_inputs: Sequence[Any]) -> list[Any]:
    """Makes the graph ask its tensors for their sizes, and returns the example inputs that remain."""
    graph = module.graph
    placeholders = graph.find_nodes(op="placeholder")
    sources = {node: getattr(node.meta.get("grapharg"), "source", None) for node in placeholders}
    memory = {
        sources[node]: (node, example.untyped_storage()._cdata)
        for node, example in zip(placeholders, example_inputs, strict=True)
        if type(example) in (torch.Tensor, torch.nn.Parameter) and torch._C._has_storage(example)
    }
    # Inputs that share memory may be rebuilt from one base, which needs their sizes as arguments.
    sharers = Counter(address for _, address in memory.values())
    tensors = {source: node for source, (node, address) in memory.items() if sharers[address] == 1}
    first_call = next(node for node in graph.nodes if node.op != "placeholder")
    remaining = []
    for node, example in zip(placeholders, example_inputs, strict=True):
        source = sources[node]
        is_size = isinstance(source, TensorPropertySource) and source.prop is TensorProperty.SIZE
        if source is None or not is_size or source.base not in tensors:
            remaining.append(example)
            continue
        if node.users:
            with graph.inserting_before(first_call):
                size = graph.call_method("size", (tensors[source.base], source.idx))
            size.meta["example_value"] = node.meta["example_value"]
            node.replace_all_uses_with(size)
        graph.erase_node(node)
    module.recompile()
    return remaining
