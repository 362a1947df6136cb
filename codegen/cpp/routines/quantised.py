"""Products of int8 tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from latebind.codegen.cpp import syntax
from latebind.codegen.cpp.routines.registry import Host, optional, prints_call
from latebind.lowering.tensor_ir import ir
from latebind.lowering.tensor_ir.values import Value


def _quantisation(host: Host, scale: Any, zero: Any) -> str:
    def each(given: Any, dtype: torch.dtype) -> str:
        if isinstance(given, Value):
            return syntax.braced([host.pointer(given)])
        return syntax.braced(["nullptr", host.number(given, dtype)])

    return f"int8::Quantisation{syntax.braced([each(scale, torch.float32), each(zero, torch.int64)])}"


def _operands(host: Host, op: ir.Call) -> list[str]:
    given = op.arguments
    output = [given["low"], given["high"]]
    if given["inverse_scale"] is not None:
        output += [given["inverse_scale"], given["output_zero"]]
    numbers = (host.number(number, torch.float32) for number in output)
    return [
        "host",
        host.view(op.result),
        f"int8::Output{syntax.braced(numbers)}",
        host.view(given["input"]),
        _quantisation(host, given["input_scale"], given["input_zero"]),
        host.view(given["weight"]),
        _quantisation(host, given["weight_scale"], given["weight_zero"]),
        optional(host, given["bias"]),
        f"int8::Constants{syntax.braced(map(host.pointer, given['constants']))}",
        host.weight_cache(True),
    ]


@prints_call
def int8_linear(host: Host, op: ir.Call, **_: Any) -> Any:
    return f"int8::linear<{syntax.element_type(op.result.dtype)}>", _operands(host, op)


@prints_call
def int8_convolution(host: Host, op: ir.Call, groups: Any, **given: Sequence[Any]) -> Any:
    pairs = (syntax.braced(map(host.number, given[name][1:])) for name in ("stride", "padding", "dilation"))
    geometry = f"int8::Geometry{syntax.braced([*pairs, host.number(groups)])}"
    return f"int8::convolution<{syntax.element_type(op.result.dtype)}>", [*_operands(host, op), geometry]
