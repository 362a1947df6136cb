"""Calls an inference graph without AOTAutograd's wrappers, where they would only cost time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._functorch._aot_autograd import runtime_wrappers
from torch._functorch._aot_autograd.schemas import OutputType, ViewAndMutationMeta
from torch.fx import GraphModule

# Tells the next graph which dimensions of a result vary. Older releases name it otherwise.
mark_dynamic: Callable[[torch.Tensor, set[int]], None] = (
    getattr(runtime_wrappers, "mark_dynamo_propagated_dynamic_indices", None)
    or runtime_wrappers.maybe_mark_dynamic_helper  # type: ignore[attr-defined]
)


def direct_call(
    run: Callable[[Sequence[Any]], list[Any]],
    aten_graph: GraphModule,
    example_inputs: Sequence[Any],
    metadata: ViewAndMutationMeta,
) -> Callable[..., list[Any]] | None:
    """`run` as Dynamo calls a graph, unless something is mutated, aliased, unwrapped or added."""
    traced_outputs = aten_graph.graph.output_node().args[0]
    is_plain = (
        len(aten_graph.graph.find_nodes(op="placeholder")) == len(example_inputs)
        and all(map(_is_plain_input, example_inputs))
        and not any(info.mutates_data or info.mutates_metadata for info in metadata.input_info)
        and len(traced_outputs) == len(metadata.output_info)  # type: ignore[arg-type]
        and all(info.output_type is OutputType.non_alias for info in metadata.output_info)
        and all(type(meta).__name__ == "PlainTensorMeta" for meta in metadata.subclass_fw_graph_out_meta)
        and not metadata.tokens
        and metadata.grad_enabled_mutation is None
    )
    if not is_plain:
        return None
    varying = [(n, info.dynamic_dims) for n, info in enumerate(metadata.output_info) if info.dynamic_dims]

    def call(*arguments: Any) -> list[Any]:
        results = run(arguments)
        for position, dims in varying:
            mark_dynamic(results[position], dims)
        return results

    return call


def _is_plain_input(value: object) -> bool:
    if isinstance(value, torch.Tensor):
        return type(value) in (torch.Tensor, torch.nn.Parameter) and not (value.is_conj() or value.is_neg())
    return isinstance(value, int | torch.SymInt)
