"""The offsets of jagged tensors, and attention within their segments."""

from __future__ import annotations

from typing import Any

from latebind.codegen.cpp import syntax
from latebind.codegen.cpp.routines.registry import ROUTINES, Host, Routine, routine
from latebind.lowering import ir
from latebind.lowering.library.segments import BAD_OFFSETS
from latebind.lowering.values import Value


@routine("segments.h")
def checked_offsets(host: Host, op: ir.Call, offsets: Value, total: Any) -> Any:
    message = syntax.string(syntax.located(BAD_OFFSETS, op.location))
    return "checked_offsets", [host.pointer(op.result), host.view(offsets), host.number(total), message]


@routine("segments.h")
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


ROUTINES["segment_attention"] = Routine("attention.h", _attention)
ROUTINES["segment_attention_backward"] = Routine("attention_backward.h", _attention)
