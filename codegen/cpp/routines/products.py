"""Matrix products."""

from __future__ import annotations

from typing import Any

from latebind.codegen.cpp.routines.registry import Host, optional, routine, typed
from latebind.lowering import ir
from latebind.lowering.values import Value


@routine("matmul.h")
def matmul(host: Host, op: ir.Call, left: Value, right: Value, bias: Value | None, frozen: bool) -> Any:
    views = map(host.view, (op.result, left, right))
    return typed("matmul", left), ["host", *views, optional(host, bias), host.weight_cache(frozen)]
