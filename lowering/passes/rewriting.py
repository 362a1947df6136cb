"""Applies a rule for one expression to a whole kernel."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from latebind.lowering.tensor_ir import ir, scalar
from latebind.lowering.tensor_ir.expr import Expr, walk


def kernels(program: ir.Program) -> Iterator[ir.Kernel]:
    return (op for op in ir.all_ops(program.body) if isinstance(op, ir.Kernel))


def rewrite(kernel: ir.Kernel, rule: Callable[[Expr], Expr]) -> None:
    """Rebuilding is slow, so it looks for a match first."""
    if any(rule(expr) is not expr for expr in walk(kernel.expressions)):
        kernel.replace_operands(scalar.rewriter(rule))
