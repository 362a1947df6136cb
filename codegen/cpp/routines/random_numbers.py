"""Draws from the host's generator."""

from __future__ import annotations

from typing import Any

import torch

from latebind.codegen.cpp.routines.registry import Host, routine
from latebind.lowering import ir


def _draw(host: Host, op: ir.Call, *numbers: Any) -> Any:
    return op.routine, ["host", host.pointer(op.result), *map(host.number, (op.result.numel, *numbers))]


@routine("random.h")
def draw_uniform(host: Host, op: ir.Call, dtype: torch.dtype) -> Any:
    return _draw(host, op)


@routine("random.h")
def draw_normal(host: Host, op: ir.Call, dtype: torch.dtype, is_contiguous: Any) -> Any:
    return _draw(host, op, is_contiguous)


@routine("random.h")
def draw_bernoulli(host: Host, op: ir.Call, probability: Any) -> Any:
    return _draw(host, op, probability)


@routine("random.h")
def draw_integers(host: Host, op: ir.Call, low: Any, high: Any) -> Any:
    return _draw(host, op, low, high)


@routine("random.h")
def draw_permutation(host: Host, op: ir.Call) -> Any:
    return _draw(host, op)
