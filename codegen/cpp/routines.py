"""How each library routine is called from C++."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from latebind.codegen.cpp import syntax
from latebind.lowering import ir, library
from latebind.lowering.values import Value


class Host(Protocol):
    """What the printer of the host program lends to a routine."""

    def pointer(self, value: Value) -> str: ...

    def view(self, value: Value) -> str:
        """The initialiser of an `lb::View`."""

    def number(self, number: Any) -> str:
        """An expression, a size or a Python number."""

    def weight_cache(self, frozen: bool) -> str:
        """A pointer to a new `WeightCache` of the instance, or null."""


@dataclass(frozen=True)
class Routine:
    header: str
    # From the host, the call and its arguments by name: the function, and its arguments.
    call: Callable[..., tuple[str, list[str]]]


ROUTINES: dict[str, Routine] = {}


def _routine(header: str) -> Callable[[Callable[..., Any]], None]:
    return lambda call: ROUTINES.update({call.__name__: Routine(header, call)})


def _typed(function: str, value: Value) -> str:
    return f"{function}<{syntax.element_type(value.dtype)}>"


def _optional(host: Host, value: Value | None) -> str:
    return "nullptr" if value is None else host.pointer(value)


@_routine("matmul.h")
def matmul(host: Host, op: ir.Call, left: Value, right: Value, bias: Value | None, frozen: bool) -> Any:
    views = map(host.view, (op.result, left, right))
    return _typed("matmul", left), ["host", *views, _optional(host, bias), host.weight_cache(frozen)]


@_routine("sort.h")
def sort(host: Host, op: ir.Call, rows: Value, descending: bool) -> Any:
    how = map(host.number, (op.result.shape[1], descending))
    return _typed("sort", rows), ["host", host.view(rows), *how, *map(host.pointer, op.results)]


@_routine("search.h")
def search(host: Host, op: ir.Call, edges: Value, needles: Value, right: bool) -> Any:
    views = map(host.view, (edges, needles))
    return _typed("search", edges), ["host", host.pointer(op.result), *views, host.number(right)]


@_routine("nms.h")
def suppress(host: Host, op: ir.Call, boxes: Value, threshold: Any) -> Any:
    return _typed("suppress", boxes), [
        "host",
        host.view(boxes),
        host.number(threshold),
        host.pointer(op.result),
    ]


@_routine("segments.h")
def checked_offsets(host: Host, op: ir.Call, offsets: Value, total: Any) -> Any:
    message = syntax.string(syntax.located(library.BAD_OFFSETS, op.location))
    return "checked_offsets", [host.pointer(op.result), host.view(offsets), host.number(total), message]


@_routine("segments.h")
def segment_ids(host: Host, op: ir.Call, offsets: Value) -> Any:
    ids = [host.pointer(op.result), host.number(op.result.numel)]
    return "segment_ids", ["host", *ids, host.pointer(offsets), host.number(offsets.numel - 1)]


def _attention(
    host: Host, op: ir.Call, q_offsets: Value, kv_offsets: Value, scale: Any, causal: bool, **tensors: Value
) -> Any:
    views = map(host.view, (*op.results, *tensors.values()))
    offsets = map(host.pointer, (q_offsets, kv_offsets))
    how = map(host.number, (q_offsets.numel - 1, scale, causal))
    return _typed(op.routine, op.result), ["host", *views, *offsets, *how]


ROUTINES["segment_attention"] = ROUTINES["segment_attention_backward"] = Routine("attention.h", _attention)
