"""Dense attention."""

from __future__ import annotations

from typing import Any

from latebind.codegen.cpp.routines.registry import Host, prints_call
from latebind.lowering.tensor_ir import ir
from latebind.lowering.tensor_ir.values import Value


@prints_call
def attention(
    host: Host, op: ir.Call, q: Value, k: Value, v: Value, bias: Value | None, scale: Any, causal: bool
) -> Any:
    views = [*map(host.view, (op.result, q, k, v)), "{}" if bias is None else host.view(bias)]
    return host.typed("dense_attention", q), ["host", *views, host.number(scale), host.number(causal)]
