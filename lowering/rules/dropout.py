"""Dropout. ATen draws the mask, as eager does, so that it follows `torch.manual_seed`."""

from __future__ import annotations

import torch

from latebind.lowering import ir, scalar, traced_sizes
from latebind.lowering.builder import Builder
from latebind.lowering.registry import lowers
from latebind.lowering.rules.common import permute
from latebind.lowering.values import Value


@lowers("native_dropout")
def dropout(b: Builder, x: Value, rate: float, training: bool | None) -> list[Value]:
    if training is False:
        return [x, b.full(x.shape, torch.bool, True)]
    # Eager draws in the order of memory.
    order = traced_sizes.traced_order(b.traced[0]) or range(x.rank)
    blank, drawn = (b.value([x.shape[dim] for dim in order], torch.bool) for _ in range(2))
    b.add(ir.Empty([blank]))
    b.add(ir.Fallback([drawn], torch.ops.aten.bernoulli.p, (blank, 1 - rate), {}, "it is random", True))
    kept = permute(b, drawn, [order.index(dim) for dim in range(x.rank)])
    scale = 0.0 if rate == 1 else 1 / (1 - rate)
    return [b.map(x.shape, x.dtype, lambda i: x[i] * (scalar.cast(kept[i], x.dtype) * scale)), kept]
