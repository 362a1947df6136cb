"""The offsets of jagged tensors, and attention within their segments."""

from __future__ import annotations

from typing import Any

from latebind.codegen.cpp import syntax
from latebind.codegen.cpp.routines.registry import CALLS, Host, prints_call
from latebind.lowering.tensor_ir import ir
from latebind.lowering.tensor_ir.values import Value


@prints_call
def checked_offsets(host: Host, op: ir.Call, offsets: Value, total: Any) -> Any:
    message = syntax.string(syntax.located(str(op.description.failure), op.location))
    return "checked_offsets", [host.pointer(op.result), host.view(offsets), host.number(total), message]


@prints_call
def segment_ids(host: Host, op: ir.Call, offsets: Value) -> Any:
    ids = [host.pointer(op.result), host.number(op.result.numel)]
    return "segment_ids", ["host", *ids, host.pointer(offsets), host.number(offsets.numel - 1)]


def _attention(
    host: Host, op: ir.Call, q_offsets: Value, kv_offsets: Value, scale: Any, causal: bool, **tensors: Value
) -> Any:
    views = map(host.view, (*op.results, *tensors.values()))
    offsets = map(host.pointer, (q_offsets, kv_offsets))
    how = map(host.number, (q_offsets.numel - 1, scale, causal))
    return host.typed(op.routine, op.result), ["host", *views, *offsets, *how]


CALLS["segment_attention"] = _attention
CALLS["segment_attention_backward"] = _attention
