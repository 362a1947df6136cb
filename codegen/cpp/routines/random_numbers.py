"""Draws from the host's generator."""

from __future__ import annotations

from typing import Any

import torch

from latebind.codegen.cpp.routines.registry import Host, prints_call
from latebind.lowering.tensor_ir import ir


def _draw(host: Host, op: ir.Call, *numbers: Any) -> Any:
    return op.routine, ["host", host.pointer(op.result), *map(host.number, (op.result.numel, *numbers))]


@prints_call
def draw_uniform(host: Host, op: ir.Call, dtype: torch.dtype) -> Any:
    return _draw(host, op)


@prints_call
def draw_normal(host: Host, op: ir.Call, dtype: torch.dtype, is_contiguous: Any) -> Any:
    return _draw(host, op, is_contiguous)


@prints_call
def draw_bernoulli(host: Host, op: ir.Call, probability: Any) -> Any:
    return _draw(host, op, probability)


@prints_call
def draw_integers(host: Host, op: ir.Call, low: Any, high: Any) -> Any:
    return _draw(host, op, low, high)


@prints_call
def draw_permutation(host: Host, op: ir.Call) -> Any:
    return _draw(host, op)
