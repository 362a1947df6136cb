"""Matrix products."""

from __future__ import annotations

from typing import Any

from latebind.codegen.cpp.routines.epilogue import epilogue_argument
from latebind.codegen.cpp.routines.registry import Host, optional, prints_call
from latebind.lowering.tensor_ir import ir
from latebind.lowering.tensor_ir.values import Value, part_of


@prints_call
def matmul(
    host: Host, op: ir.Call, left: Value, right: Value, bias: Value | None, frozen: bool, epilogue: Any = None
) -> Any:
    views = map(host.view, (op.result, left, right))
    # A layer that the program uses in several places, as in an unrolled step, is packed once.
    weights = tuple((each.storage, part_of(each)) for each in (right, bias) if each is not None)
    cache = host.weight_cache(frozen, weights if all(part for _, part in weights) else None)
    rest = optional(host, bias), cache, *epilogue_argument(host, epilogue)
    return host.typed("matmul", left), ["host", *views, *rest]


@prints_call
def bfloat16_matmul(
    host: Host, op: ir.Call, left: Value, right: Value, bias: Value | None, epilogue: Any = None
) -> Any:
    views = map(host.view, (op.result, left, right))
    return op.routine, ["host", *views, optional(host, bias), *epilogue_argument(host, epilogue)]


@prints_call
def segment_matmul(
    host: Host, op: ir.Call, rows: Value, matrices: Value, offsets: Value, frozen: bool
) -> Any:
    views = map(host.view, (op.result, rows, matrices))
    return host.typed("segment_matmul", rows), [
        "host",
        *views,
        host.pointer(offsets),
        host.weight_cache(frozen),
    ]


@prints_call
def segment_outer_sum(host: Host, op: ir.Call, left: Value, right: Value, offsets: Value) -> Any:
    views = map(host.view, (op.result, left, right))
    return host.typed("segment_outer_sum", left), ["host", *views, host.pointer(offsets)]
