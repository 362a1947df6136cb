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


@_routine("ranks.h")
def dense_ranks(host: Host, op: ir.Call, keys: Value) -> Any:
    return "dense_ranks", ["host", *map(host.pointer, (*op.results, keys)), host.number(keys.numel)]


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


def _geometry(host: Host, transposed: bool, groups: Any, **per_dim: Any) -> str:
    triples = (", ".join(map(host.number, per_dim[name])) for name in ("stride", "padding", "dilation"))
    fields = [*(f"{{{triple}}}" for triple in triples), host.number(groups), host.number(transposed)]
    return f"ConvolutionGeometry{{{', '.join(fields)}}}"


@_routine("convolution.h")
def convolution(
    host: Host, op: ir.Call, images: Value, weight: Value, bias: Value | None, frozen: bool, **how: Any
) -> Any:
    views = map(host.view, (op.result, images, weight))
    rest = _optional(host, bias), _geometry(host, **how), host.weight_cache(frozen)
    return _typed("convolution", images), ["host", *views, *rest]


@_routine("convolution.h")
def convolution_weight_gradient(host: Host, op: ir.Call, grad: Value, images: Value, **how: Any) -> Any:
    views = map(host.view, (op.result, grad, images))
    return _typed(op.routine, images), ["host", *views, _geometry(host, False, **how)]


def _fourier(host: Host, op: ir.Call, rows: Value, **how: Any) -> Any:
    signal = op.result if op.routine == "fft_real_inverse" else rows
    numbers = map(host.number, (*signal.shape[:2], *how.values()))
    return _typed(op.routine, rows), ["host", host.pointer(op.result), host.pointer(rows), *numbers]


for _name in ("fft_complex", "fft_real_forward", "fft_real_inverse"):
    ROUTINES[_name] = Routine("fft.h", _fourier)
