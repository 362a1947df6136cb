"""AOTAutograd: from Dynamo's graph to functional ATen graphs for inference, forward and backward."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.utils import counters
from torch._functorch import config
from torch._functorch.aot_autograd import aot_module_simplified
from torch._guards import TracingContext
from torch.fx import GraphModule

from latebind._torch_private.direct_call import direct_call
from latebind._torch_private.gate import hooks_enabled


def compile_through_aten(
    graph: GraphModule,
    example_inputs: Sequence[Any],
    compile_graph: Callable[[GraphModule, Sequence[int]], Any],
    decompositions: Mapping[Any, Callable[..., Any]],
    partition: Callable[..., tuple[GraphModule, GraphModule]],
) -> Callable[..., Any]:
    """`compile_graph` gets a graph and the positions of its weights, and returns a boxed callable.

    If that needs no ATen, and so heeds neither grad mode nor autocast, its `native_run` is the bare function.
    """
    direct: Callable[..., Any] | None = None

    def compile_boxed(aten_graph: GraphModule, weights: Sequence[int] = ()) -> Any:
        with hooks_enabled(False):
            run = compile_graph(aten_graph, weights)
        if not getattr(run, "_boxed_call", False):
            run._boxed_call = True
        return run

    def inference(aten_graph: GraphModule, _: object) -> Any:
        nonlocal direct
        metadata = TracingContext.get().fw_metadata
        assert metadata is not None
        mutated = set(metadata.mutated_inp_runtime_indices)
        mutated |= {i for i, info in enumerate(metadata.input_info) if info.mutates_data}
        run = compile_boxed(aten_graph, [i for i in metadata.static_input_indices if i not in mutated])
        if native_run := getattr(run, "native_run", None):
            direct = direct_call(native_run, aten_graph, example_inputs, metadata)
        return run

    def forward(aten_graph: GraphModule, _: object) -> Any:
        return compile_boxed(aten_graph)

    def backward(aten_graph: GraphModule, _: object) -> Any:
        # Dynamo shields the forward call itself, but backward may start inside any compiled function.
        run: Any = torch.compiler.disable(compile_boxed(aten_graph))
        run._boxed_call = True
        return run

    with config.patch(force_non_lazy_backward_lowering=True, donated_buffer=False):
        wrapped = aot_module_simplified(
            graph,
            example_inputs,
            fw_compiler=forward,  # type: ignore[arg-type]
            bw_compiler=backward,  # type: ignore[arg-type]
            inference_compiler=inference,  # type: ignore[arg-type]
            partition_fn=partition,
            decompositions=dict(decompositions),
            keep_inference_input_mutations=True,
        )
    # Under DistributedDataParallel, this tells Dynamo to make the first call, which AOTAutograd answers
    # with fake tensors.
    counters["aot_autograd"]["total"] += 1
    return wrapped if TracingContext.get().fakify_first_call else direct or wrapped
