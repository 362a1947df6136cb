"""Dense attention."""

from __future__ import annotations

from typing import Any

from latebind.codegen.cpp.routines.registry import Host, optional, prints_call
from latebind.lowering.tensor_ir import ir
from latebind.lowering.tensor_ir.values import Value


@prints_call
def attention(
    host: Host, op: ir.Call, q: Value, k: Value, v: Value, bias: Value | None, scale: Any, causal: bool
) -> Any:
    views = [*map(host.view, (op.result, q, k, v)), "{}" if bias is None else host.view(bias)]
    return host.typed("dense_attention", q), ["host", *views, host.number(scale), host.number(causal)]


@prints_call
def selected_attention(
    host: Host,
    op: ir.Call,
    q: Value,
    k: Value,
    v: Value,
    bias: Value | None,
    query_rows: Value,
    key_rows: Value | None,
    extents: Any,
    scale: Any,
    causal: bool,
) -> Any:
    views = [*map(host.view, (op.result, q, k, v)), "{}" if bias is None else host.view(bias)]
    rows = host.pointer(query_rows), optional(host, key_rows)
    return host.typed(op.routine, q), ["host", *views, *rows, *map(host.number, (*extents, scale, causal))]
