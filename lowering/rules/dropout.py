"""Dropout, with the mask that eager would draw."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from latebind.lowering.errors import Unsupported
from latebind.lowering.frontend.builder import Builder
from latebind.lowering.frontend.registry import lowers
from latebind.lowering.frontend.tensor_operations import permute
from latebind.lowering.rules.random_numbers import Shape, coin_flips, memory_order
from latebind.lowering.tensor_ir import ir, scalar
from latebind.lowering.tensor_ir.values import Value


@lowers("native_dropout")
def dropout(b: Builder, x: Value, rate: float, training: bool | None) -> list[Value]:
    if training is False:
        return [x, b.full(x.shape, torch.bool, True)]
    if b.device.type == "cuda":
        raise Unsupported("it is random")  # Eager's fused kernel draws other numbers than `bernoulli` does.
    flip = _coin_flips_in_aten if "draw_bernoulli" in b.missing_routines else coin_flips
    kept = flip(b, x.shape, memory_order(b.traced[0]), 1 - rate)
    scale = 0.0 if rate == 1 else 1 / (1 - rate)
    return [b.map(x.shape, x.dtype, lambda i: x[i] * (scalar.cast(kept[i], x.dtype) * scale)), kept]


def _coin_flips_in_aten(b: Builder, shape: Shape, order: Sequence[int], chance: float) -> Value:
    blank, drawn = (b.value([shape[dim] for dim in order], torch.bool) for _ in range(2))
    b.add(ir.Empty([blank]))
    b.add(ir.Fallback([drawn], torch.ops.aten.bernoulli.p, (blank, chance), {}, "it is random", True))
    return permute(b, drawn, [order.index(dim) for dim in range(len(shape))])
