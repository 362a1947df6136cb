"""Sorting, searching and suppression."""

from __future__ import annotations

from typing import Any

from latebind.codegen.cpp.routines.registry import Host, prints_call
from latebind.lowering.tensor_ir import ir
from latebind.lowering.tensor_ir.values import Value


@prints_call
def sort(host: Host, op: ir.Call, rows: Value, descending: bool) -> Any:
    how = map(host.number, (op.result.shape[1], descending))
    return host.typed("sort", rows), ["host", host.view(rows), *how, *map(host.pointer, op.results)]


@prints_call
def dense_ranks(host: Host, op: ir.Call, keys: Value) -> Any:
    return "dense_ranks", ["host", *map(host.pointer, (*op.results, keys)), host.number(keys.numel)]


@prints_call
def search(host: Host, op: ir.Call, edges: Value, needles: Value, right: bool) -> Any:
    views = map(host.view, (edges, needles))
    return host.typed("search", edges), ["host", host.pointer(op.result), *views, host.number(right)]


@prints_call
def suppress(host: Host, op: ir.Call, boxes: Value, threshold: Any) -> Any:
    return host.typed("suppress", boxes), [
        "host",
        host.view(boxes),
        host.number(threshold),
        host.pointer(op.result),
    ]
