"""Convolutions."""

from __future__ import annotations

from typing import Any

from latebind.codegen.cpp.routines.epilogue import epilogue_argument
from latebind.codegen.cpp.routines.registry import Host, optional, prints_call
from latebind.lowering.tensor_ir import ir
from latebind.lowering.tensor_ir.values import Value


def _geometry(host: Host, transposed: bool, groups: Any, **per_dim: Any) -> str:
    triples = (", ".join(map(host.number, per_dim[name])) for name in ("stride", "padding", "dilation"))
    fields = [*(f"{{{triple}}}" for triple in triples), host.number(groups), host.number(transposed)]
    return f"ConvolutionGeometry{{{', '.join(fields)}}}"


@prints_call
def convolution(
    host: Host,
    op: ir.Call,
    images: Value,
    weight: Value,
    bias: Value | None,
    frozen: bool,
    epilogue: Any = None,
    **how: Any,
) -> Any:
    views = map(host.view, (op.result, images, weight))
    rest = optional(host, bias), _geometry(host, **how), host.weight_cache(frozen)
    return host.typed("convolution", images), ["host", *views, *rest, *epilogue_argument(host, epilogue)]


@prints_call
def convolution_weight_gradient(host: Host, op: ir.Call, grad: Value, images: Value, **how: Any) -> Any:
    views = map(host.view, (op.result, grad, images))
    return host.typed(op.routine, images), ["host", *views, _geometry(host, False, **how)]
