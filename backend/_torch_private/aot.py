"""AOTAutograd: from Dynamo's graph to functional ATen graphs for inference, forward and backward."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch._dynamo.utils import counters
from torch._functorch import config
from torch._functorch._aot_autograd.schemas import ViewAndMutationMeta
from torch._functorch.aot_autograd import aot_module_simplified
from torch._guards import TracingContext
from torch.fx import GraphModule
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from latebind._torch_private.direct_call import direct_call
from latebind._torch_private.patches.gate import hooks_enabled


class Compiled(NamedTuple):
    """`run` takes one list of arguments. If it is native, it heeds neither grad mode nor autocast."""

    run: Callable[[Sequence[Any]], list[Any]]
    is_native: bool


def compile_through_aten(
    graph: GraphModule,
    example_inputs: Sequence[Any],
    compile_graph: Callable[[GraphModule, Sequence[int], bool], Compiled],
    decompositions: Mapping[Any, Callable[..., Any]],
    partition: Callable[..., tuple[GraphModule, GraphModule]],
) -> tuple[Callable[..., Any], frozenset[int]]:
    """The function that Dynamo should call, and the positions of the arguments that it may write to.

    `compile_graph` gets an ATen graph, the positions of its weights, and whether it is a backward graph.
    """
    direct: Callable[..., Any] | None = None
    written: frozenset[int] = frozenset()
    backward_error: Exception | None = None

    def compile_forward(aten_graph: GraphModule, _: object, is_inference: bool) -> Any:
        nonlocal direct, written
        metadata = TracingContext.get().fw_metadata
        assert metadata is not None
        # Left as None, this makes AOTAutograd refuse `retain_graph`. Our backward overwrites no saved tensor.
        metadata.bw_donated_idxs = []
        mutated = set(metadata.mutated_inp_runtime_indices)
        mutated |= {i for i, info in enumerate(metadata.input_info) if info.mutates_data}
        written = _written_arguments(mutated, metadata, example_inputs)
        weights = [i for i in metadata.static_input_indices if i not in mutated] if is_inference else []
        with hooks_enabled(False):
            compiled = compile_graph(aten_graph, weights, False)
        if is_inference and compiled.is_native:
            direct = direct_call(compiled.run, aten_graph, example_inputs, metadata)
        return _boxed(compiled.run)

    def compile_backward(aten_graph: GraphModule, _: object) -> Any:
        nonlocal backward_error
        try:
            with hooks_enabled(False):
                compiled = compile_graph(aten_graph, (), True)
        except Exception as error:
            # AOTAutograd would log it, and try again in the middle of the user's backward pass.
            backward_error = error
            return _boxed(aten_graph)
        # Dynamo shields the forward call itself, but backward may start inside any compiled function.
        return _boxed(torch.compiler.disable(compiled.run))

    with config.patch(force_non_lazy_backward_lowering=True, donated_buffer=False):
        wrapped = aot_module_simplified(
            graph,
            example_inputs,
            fw_compiler=functools.partial(compile_forward, is_inference=False),
            bw_compiler=compile_backward,  # type: ignore[arg-type]
            inference_compiler=functools.partial(compile_forward, is_inference=True),
            partition_fn=partition,
            decompositions=dict(decompositions),
            keep_inference_input_mutations=True,
        )
    if backward_error is not None:
        raise backward_error
    # Under DistributedDataParallel, this tells Dynamo to make the first call, which AOTAutograd answers
    # with fake tensors.
    counters["aot_autograd"]["total"] += 1
    return (wrapped if TracingContext.get().fakify_first_call else direct or wrapped), written


def _boxed(run: Callable[[Sequence[Any]], Any]) -> Any:
    """Tells AOTAutograd to pass the arguments as one list."""
    boxed: Any = functools.partial(run)
    boxed._boxed_call = True
    return boxed


def _written_arguments(
    mutated: set[int], metadata: ViewAndMutationMeta, arguments: Sequence[Any]
) -> frozenset[int]:
    """AOTAutograd numbers its inputs otherwise if it has merged aliases or taken subclasses apart."""
    is_renumbered = len(metadata.input_info) != len(arguments) or any(
        map(is_traceable_wrapper_subclass, arguments)
    )
    return frozenset(range(len(arguments)) if mutated and is_renumbered else mutated)
