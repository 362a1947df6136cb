"""Hands half-precision operands to a library as they are stored, where rules have widened them to float32."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import torch

from latebind.lowering.frontend.builder import Builder
from latebind.lowering.tensor_ir import ir, scalar
from latebind.lowering.tensor_ir.expr import Expr, Load, indices_of
from latebind.lowering.tensor_ir.values import Value

Bodies = Mapping[Value, Expr]


def multiply_in_bfloat16(program: ir.Program) -> None:
    """For the CPU. The sums and the result stay in float32."""

    def replace(b: Builder, op: ir.Call, maps: Bodies) -> None:
        stored = {name: _stored(op.arguments[name], maps) for name in ("left", "right")}
        if all(each is not None and each.value.dtype == torch.bfloat16 for each in stored.values()):
            narrow = {name: _narrowed(b, op.arguments[name], each) for name, each in stored.items()}
            op.routine, op.arguments = "bfloat16_matmul", narrow | {"bias": op.arguments["bias"]}
        b.block.ops.append(op)

    _for_each_call(program, ("matmul",), replace)


def _for_each_call(
    program: ir.Program, routines: tuple[str, ...], replace: Callable[[Builder, ir.Call, Bodies], None]
) -> None:
    """Runs before fusion, while each conversion is a map of its own."""
    maps = {op.result: op.bodies[0] for op in ir.all_ops(program.body) if isinstance(op, ir.Map)}
    for block in list(ir.all_blocks(program.body)):
        b = Builder()
        for op in block.ops:
            if isinstance(op, ir.Call) and op.routine in routines:
                b.location, b.device = op.location, op.results[0].device
                replace(b, op, maps)
            else:
                b.block.ops.append(op)
        block.ops = b.block.ops


def _stored(x: Value, maps: Bodies) -> Load | None:
    """The element of a float32 tensor as a load from a half-precision one, if it is no more than that."""
    element = x[indices_of(x.shape)]
    while isinstance(element, Load) and element.value.dtype == torch.float32 and element.value in maps:
        element = scalar.element(maps[element.value], element.value.shape, element.indices)
    is_half = isinstance(element, Load) and element.value.dtype in (torch.float16, torch.bfloat16)
    return element if is_half and isinstance(element, Load) else None


def _narrowed(b: Builder, x: Value, element: Load | None) -> Value:
    assert element is not None
    return b.map(x.shape, element.value.dtype, lambda _: element)
