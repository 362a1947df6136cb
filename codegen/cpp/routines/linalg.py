"""Linear algebra."""

from __future__ import annotations

from typing import Any

from latebind.codegen.cpp.routines.registry import Host, optional, prints_call
from latebind.lowering.tensor_ir import ir
from latebind.lowering.tensor_ir.values import Value


@prints_call
def lu_factor(host: Host, op: ir.Call, a: Value) -> Any:
    return host.typed(op.routine, a), [
        "host",
        *map(host.pointer, (*op.results, a)),
        *map(host.number, a.shape),
    ]


@prints_call
def pivoted_order(host: Host, op: ir.Call, pivots: Value) -> Any:
    sizes = map(host.number, (*op.result.shape, pivots.shape[1]))
    return op.routine, [host.pointer(op.result), host.pointer(pivots), *sizes]


@prints_call
def cholesky(host: Host, op: ir.Call, a: Value) -> Any:
    pointers = map(host.pointer, (*op.results, a))
    return host.typed(op.routine, a), ["host", *pointers, *map(host.number, a.shape[:2])]


@prints_call
def solve_lower(host: Host, op: ir.Call, a: Value, b: Value) -> Any:
    pointers = map(host.pointer, (op.result, a, b))
    return host.typed(op.routine, a), ["host", *pointers, *map(host.number, b.shape)]


@prints_call
def qr(host: Host, op: ir.Call, a: Value) -> Any:
    sizes = map(host.number, (*a.shape, op.tensors[0].shape[2]))
    return op.routine, ["host", *map(host.pointer, (*op.results, a)), *sizes]


@prints_call
def eigh(host: Host, op: ir.Call, a: Value) -> Any:
    values, info, vectors = [*op.tensors, None][:3]
    pointers = (optional(host, each) for each in (values, vectors, info, a))
    return op.routine, ["host", *pointers, *map(host.number, a.shape[:2])]


@prints_call
def svd(host: Host, op: ir.Call, a: Value, full: bool) -> Any:
    values, info, u, v = [*op.tensors, None, None][:4]
    pointers = (optional(host, each) for each in (values, u, v, info, a))
    return op.routine, ["host", *pointers, *map(host.number, (*a.shape, full))]
