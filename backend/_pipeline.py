"""From an ATen graph to a function: lower, optimise, print, build, load."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.fx import GraphModule

import latebind.lowering.rules  # noqa: F401 (registers them)
from latebind import _cpu, _progress
from latebind._boundary.sparse import SparseSplit, split_off_sparse
from latebind._dump import Dump
from latebind._eager import in_aten
from latebind._options import Options
from latebind.codegen import triton
from latebind.codegen.cpp import print_program
from latebind.lowering.errors import CompileError, Location, SetupError
from latebind.lowering.frontend import fallbacks
from latebind.lowering.frontend.registry import native_operators
from latebind.lowering.frontend.whole_graph import lower_graph
from latebind.lowering.passes import Observer, optimise
from latebind.lowering.targets import CPP, Target
from latebind.lowering.tensor_ir import ir
from latebind.lowering.tensor_ir.expr import Expr
from latebind.lowering.tensor_ir.printer import operator_name
from latebind.lowering.tensor_ir.values import CPU, Value
from latebind.lowering.tensor_ir.verifier import verify

__all__ = ["CompiledGraph", "compile_aten_graph", "native_operators"]

_ALLOW_FALLBACKS = 'Write it with other operators, or leave out options={"fallback": "error"}.'


@dataclass
class CompiledGraph:
    """Called with one list of arguments."""

    program: ir.Program
    source: str
    kernel_names: dict[ir.Op, str]
    run: Callable[[Sequence[Any]], list[Any]]
    # Each place where the host waits for a GPU: why, and the user's line.
    host_reads: list[tuple[str, Location | None]] = field(default_factory=list)
    # `run`, if it calls nothing of PyTorch's but its allocator.
    native_run: Callable[[Sequence[Any]], list[Any]] | None = None
    # The operators on sparse tensors that ATen runs after the program, and the user's lines.
    sparse_calls: list[tuple[str, Location | None]] = field(default_factory=list)

    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        return self.run(arguments)


def compile_aten_graph(
    graph: GraphModule, options: Options, *, constant_inputs: Collection[int] = ()
) -> CompiledGraph:
    """`constant_inputs` are the positions of the inputs that never change, such as frozen weights."""
    if split := split_off_sparse(graph):
        return _compile_dense_part(split, options, constant_inputs)
    gpu = first_gpu(graph)
    if options.target == "triton" or (options.target is None and gpu is not None):
        return _compile_for_triton(graph, options, constant_inputs, gpu or CPU)
    dump = Dump(graph)
    program = plan(graph, constant_inputs, CPP, dump.stage)
    if options.fallback == "error":
        _refuse_fallbacks(program)
    code = print_program(program)
    dump.code(code)
    frozen = [position for position in constant_inputs if isinstance(program.body.params[position], Value)]
    with _progress.stage("building C++"):
        run = _with_constant_outputs(_cpu.load(code, program.constants, frozen), program.body.yielded)
    return CompiledGraph(
        program, code.source, code.kernel_names, run, native_run=None if code.fallbacks else run
    )


def _compile_dense_part(
    split: SparseSplit, options: Options, constant_inputs: Collection[int]
) -> CompiledGraph:
    calls = [
        (operator_name(node.target), Location.from_stack_trace(node.meta.get("stack_trace")))
        for node in split.sparse_calls
    ]
    if options.fallback == "error":
        name, location = calls[0]
        raise CompileError(
            f"{name} would run in ATen, because it has a sparse tensor:", location, _ALLOW_FALLBACKS
        )
    dense, finish = (
        compile_aten_graph(split.dense, options, constant_inputs=constant_inputs),
        in_aten(split.sparse),
    )
    return replace(
        dense, run=lambda arguments: finish(dense.run(arguments)), native_run=None, sparse_calls=calls
    )


@_progress.stage("optimising")
def plan(
    graph: GraphModule,
    constant_inputs: Collection[int],
    target: Target = CPP,
    observer: Observer | None = None,
    without: Collection[str] = (),
) -> ir.Program:
    """The optimised IR. `observer` sees it as "lowered" and after each pass, less those in `without`."""
    program = lower_graph(
        graph, constant_inputs, ("cpu", target.device.type), target.missing_routines, target.is_gpu
    )
    if observer is not None:
        observer("lowered", program)
    optimise(program, target, observer, without)
    verify(program)
    return program


def first_gpu(graph: GraphModule) -> torch.device | None:
    modules = (module for module in graph.modules() if isinstance(module, GraphModule))
    traced = ir.leaves([node.meta.get("val") for module in modules for node in module.graph.nodes])
    return next((x.device for x in traced if isinstance(x, torch.Tensor) and x.is_cuda), None)


@_progress.stage("building Triton kernels")
def _compile_for_triton(
    graph: GraphModule, options: Options, constant_inputs: Collection[int], device: torch.device
) -> CompiledGraph:
    if importlib.util.find_spec("triton") is None:
        raise SetupError("latebind needs Triton for this graph.", advice="Install it: pip install triton")
    from latebind import _triton

    _triton.check_can_run(device)
    dump = Dump(graph)
    program = plan(graph, constant_inputs, _triton.target_for(device, device == CPU), dump.stage)
    if options.fallback == "error":
        _refuse_fallbacks(program)
    code = triton.print_program(program, device)
    dump.code(code)
    replays = options.mode in ("reduce-overhead", "max-autotune")
    loaded = _triton.LoadedProgram(code, program.constants, device, replays)
    run = _with_constant_outputs(loaded, program.body.yielded)
    return CompiledGraph(program, code.source, code.kernel_names, run, code.host_reads)


def _refuse_fallbacks(program: ir.Program) -> None:
    if listed := fallbacks.listed(program, " would run in ATen"):
        raise CompileError("\n".join(listed), advice=_ALLOW_FALLBACKS)


def _with_constant_outputs(
    run: Callable[[Sequence[Any]], list[Any]], outputs: Sequence[Any]
) -> Callable[[Sequence[Any]], list[Any]]:
    """Adds the outputs that native code does not compute, such as None for a gradient."""
    constants = [(n, output) for n, output in enumerate(outputs) if not isinstance(output, Value | Expr)]

    def completed(arguments: Sequence[Any]) -> list[Any]:
        results = run(arguments)
        for position, constant in constants:
            results.insert(position, constant)
        return results

    return completed if constants else run
