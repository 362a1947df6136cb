"""From an ATen graph to a function: lower, optimise, print, build, load."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import GraphModule

import latebind.lowering.rules  # noqa: F401 (registers them)
from latebind import _cpu
from latebind._options import Options
from latebind.codegen.cpp import print_program
from latebind.lowering import fallbacks, ir
from latebind.lowering.boundary import lower_graph
from latebind.lowering.errors import CompileError
from latebind.lowering.expr import Expr
from latebind.lowering.passes import optimise
from latebind.lowering.registry import native_operators
from latebind.lowering.values import Value
from latebind.lowering.verifier import verify

__all__ = ["CompiledGraph", "compile_aten_graph", "native_operators"]


@dataclass
class CompiledGraph:
    """Called with one list of arguments, as AOTAutograd calls a function that says so."""

    program: ir.Program
    source: str
    kernel_names: dict[ir.Op, str]
    run: Callable[[Sequence[Any]], list[Any]]
    _boxed_call: bool = True

    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        return self.run(arguments)


def compile_aten_graph(
    graph: GraphModule, options: Options, *, constant_inputs: Collection[int] = ()
) -> CompiledGraph:
    """`constant_inputs` are the positions of the inputs that never change, such as frozen weights."""
    program = lower_graph(graph, constant_inputs)
    optimise(program)
    verify(program)
    if options.fallback == "error":
        _refuse_fallbacks(program)
    code = print_program(program)
    run = _with_constant_outputs(_cpu.load(code, program.constants), program.body.yielded)
    return CompiledGraph(program, code.source, code.kernel_names, run)


def _refuse_fallbacks(program: ir.Program) -> None:
    ops = [op for op in ir.all_ops(program.body) if isinstance(op, ir.Fallback)]
    listed = dict.fromkeys(
        f"{fallbacks.name(op.target)} would run in ATen, because {op.reason}:\n"
        + (op.location.describe() if op.location else "  (no source line)")
        for op in ops
    )
    if listed:
        advice = 'Write it with other operators, or leave out options={"fallback": "error"}.'
        raise CompileError("\n".join(listed), advice=advice)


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
