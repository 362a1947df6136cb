"""How a kernel's loops walk memory. The passes and the schedulers both decide from this."""

from __future__ import annotations

from collections.abc import Sequence

from latebind.lowering.analysis import placement
from latebind.lowering.tensor_ir import ir, positions, scalar, sizes
from latebind.lowering.tensor_ir.expr import Division, Expr, Load, Var, walk
from latebind.lowering.tensor_ir.sizes import Size


def with_addresses(expr: Expr) -> Expr:
    """`expr` with each load's indices replaced by one: its position in memory."""
    return scalar.rewriter(lambda e: Load(e.value, (placement.address(e),)) if isinstance(e, Load) else e)(
        expr
    )


def divisor_of(var: Var, addressed: list[Expr]) -> Size | None:
    """A size that `var` is divided by and that divides its extent: a loop to split it into."""
    divisors = (e.divisor for e in walk(addressed) if isinstance(e, Division) and e.position is var)
    return next((d for d in divisors if sizes.exact_quotient(var.extent, d) is not None), None)


def jumps(addresses: list[Expr], var: Var) -> int:
    """How many of these addresses neither stay nor step by 1 along `var`."""
    steps = (positions.stride_along(address, var) for address in addresses)
    # A step that is a min or a max is a broadcast decided at run time: 1 or 0.
    return sum(step not in (0, 1) and not isinstance(step, sizes.Min | sizes.Max) for step in steps)


def ordered_vars(op: ir.Scatter) -> list[Var]:
    """The loops in which two steps may write one element."""

    def is_index(var: Var) -> bool:
        steps = (positions.stride_along(index, var) for index in op.indices if index.free == {var})
        return any(step is not None and (sizes.at_most(1, step) or sizes.at_most(step, -1)) for step in steps)

    return [] if op.unique else [var for var in op.vars if not is_index(var)]


def row_widths(var: Var, roots: Sequence[Expr]) -> list[Size]:
    """The widths at which a flat loop can run as rows and columns, so that it divides once for each row."""
    divisors = [e.divisor for e in walk(roots) if isinstance(e, Division) and e.position is var]
    multiples = (var.extent, *divisors)
    return [d for d in divisors if all(sizes.exact_quotient(size, d) is not None for size in multiples)]
