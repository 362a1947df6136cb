"""The adapter for torch.compile.

Dynamo evaluates each call once while it builds its graph, and AOTAutograd again while it traces that
graph to ATen. Both evaluations go through the table of forms, so they agree on every size.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule, Node

from latebind._capture import hooks
from latebind._capture.decompositions import decomposition_table
from latebind._capture.mode import FormMode
from latebind._capture.partition import partition
from latebind._torch_private import frames, node_evaluation, row_length_attributes
from latebind._torch_private.aot import compile_through_aten
from latebind._torch_private.decompositions import OpOverload


def install(backend_type: type) -> None:
    hooks.install()
    node_evaluation.install(_evaluate)
    row_length_attributes.install()
    frames.install(backend_type)


def compile_dynamo_graph(
    graph: GraphModule,
    example_inputs: Sequence[Any],
    compile_graph: Callable[[GraphModule, Sequence[int]], Any],
    native_operators: frozenset[OpOverload],
) -> Callable[..., Any]:
    for module in graph.modules():
        if isinstance(module, GraphModule):
            for node in filter(_is_plain_call, module.graph.nodes):
                node.op, node.target = "call_function", _through_forms(node)
            module.recompile()
    decompositions = decomposition_table(native_operators)
    return compile_through_aten(graph, example_inputs, compile_graph, decompositions, partition)


def _evaluate(node: Node, run: Callable[[], Any]) -> Any:
    if not _is_plain_call(node):
        return run()
    with FormMode():
        return run()


def _is_plain_call(node: Node) -> bool:
    """Whether the node is a call that takes no subgraph. A subgraph's calls are treated one by one."""
    takes_subgraph = any(source.op == "get_attr" and "example_value" not in source.meta for source in node.all_input_nodes)
    return node.op in ("call_function", "call_method") and not takes_subgraph


def _through_forms(node: Node) -> Callable[..., Any]:
    target = node.target

    def call(*args: Any, **kwargs: Any) -> Any:
        with FormMode():
            if isinstance(target, str):
                return getattr(args[0], target)(*args[1:], **kwargs)
            return target(*args, **kwargs)

    call.__name__ = call.__qualname__ = f"call_{node.name}"
    return call
