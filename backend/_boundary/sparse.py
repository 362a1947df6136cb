"""Leaves to ATen the end of a graph that builds sparse tensors, such as an embedding's gradient."""

from __future__ import annotations

import copy
from dataclasses import dataclass

import torch
from torch.fx import Graph, GraphModule, Node
from torch.utils._pytree import tree_leaves


@dataclass(frozen=True)
class SparseSplit:
    """`dense` takes the graph's arguments. `sparse` takes the results of `dense`, and gives the graph's."""

    dense: GraphModule
    sparse: GraphModule

    @property
    def sparse_calls(self) -> list[Node]:
        return [node for node in self.sparse.graph.nodes if node.op == "call_function"]


def split_off_sparse(module: GraphModule) -> SparseSplit | None:
    """None if the graph has no sparse tensor."""
    in_aten: dict[Node, None] = {}
    for node in module.graph.nodes:
        if node.op == "call_function" and (
            _is_sparse(node) or any(n in in_aten for n in node.all_input_nodes)
        ):
            in_aten[node] = None
    if not in_aten:
        return None
    in_aten[module.graph.output_node()] = None
    handed_on = list(dict.fromkeys(n for node in in_aten for n in node.all_input_nodes if n not in in_aten))

    dense, sparse = Graph(), Graph()
    copies: dict[Node, Node] = {}
    for node in module.graph.nodes:
        if node not in in_aten:
            copies[node] = dense.node_copy(node, copies.__getitem__)
    dense.output(tuple(copies[node] for node in handed_on))

    copies = {node: sparse.placeholder(node.name) for node in handed_on}
    for node, placeholder in copies.items():
        placeholder.meta = copy.copy(node.meta)
    for node in in_aten:
        copies[node] = sparse.node_copy(node, copies.__getitem__)
    return SparseSplit(GraphModule(module, dense), GraphModule(module, sparse))


def _is_sparse(node: Node) -> bool:
    tensors = (leaf for leaf in tree_leaves(node.meta.get("val")) if isinstance(leaf, torch.Tensor))
    return any(tensor.layout != torch.strided for tensor in tensors)
