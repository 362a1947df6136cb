"""Which matmuls can read their number of rows on the device."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import torch

from latebind.lowering.tensor_ir import bounds, ir, sizes
from latebind.lowering.tensor_ir.sizes import Symbol
from latebind.lowering.tensor_ir.values import Value

# The kernel has 32-bit positions in its weight.
_MOST_WEIGHTS = 1 << 30


def read_in_any_case(program: ir.Program, ops: Sequence[ir.Op]) -> set[Symbol]:
    """The sizes that outputs, ATen or another routine need. With those at hand, cuBLAS is better."""
    others = [
        op
        for op in ops
        if isinstance(op, ir.Fallback) or (isinstance(op, ir.Call) and op.routine != "matmul")
    ]
    handed = (x for op in (*others, program.body.ops[-1]) for x in (*op.tensors, *op.operands))
    return ir.layout_symbols([x for x in handed if isinstance(x, Value)])


def count_of(op: ir.Call, on_device: Collection[Symbol]) -> Symbol | None:
    """The one size on the device that the number of rows is a multiple of, if the kernel can do this call."""
    if op.routine != "matmul" or op.result.dtype == torch.float64 or op.result.shape[0] != 1:
        return None
    rows, left = op.result.shape[1], op.arguments["left"]
    counts = rows.free_symbols.intersection(on_device)
    if len(counts) != 1 or not bounds.has_linear_bound(rows, on_device):
        return None
    (count,) = counts
    for_each = sizes.exact_quotient(rows, count)
    if for_each is None or count in for_each.free_symbols:
        return None
    are_contiguous = all(
        (x.strides or ())[1:] == (x.shape[2], 1) and x.offset == 0 for x in (left, op.result)
    )
    return count if are_contiguous and _has_a_fixed_weight(op, on_device) else None


def _has_a_fixed_weight(op: ir.Call, on_device: Collection[Symbol]) -> bool:
    weight, bias = op.arguments["right"], op.arguments["bias"]
    if not all(map(sizes.static, (*weight.shape[1:], *weight.strides[1:]))) or weight.numel >= _MOST_WEIGHTS:
        return False
    return ir.layout_symbols([weight] if bias is None else [weight, bias]).isdisjoint(on_device)
