"""Draws from the default generator. Each fills one vector."""

from __future__ import annotations

import torch
from torch import Tensor

from latebind.lowering.library.registry import Shapes, routine


@routine("kernels/random.h", on_gpu=False, draws=True)
def draw_uniform(shapes: Shapes, dtype: torch.dtype) -> list[Tensor]:
    return [torch.rand(shapes[0], dtype=dtype)]


@routine("kernels/random.h", on_gpu=False, draws=True)
def draw_normal(shapes: Shapes, dtype: torch.dtype, is_contiguous: bool) -> list[Tensor]:
    """PyTorch has one method for a contiguous tensor, and another for the rest."""
    return [torch.empty_strided(shapes[0], [1 if is_contiguous else 2], dtype=dtype).normal_()]


@routine("kernels/random.h", on_gpu=False, draws=True)
def draw_bernoulli(shapes: Shapes, probability: float) -> list[Tensor]:
    return [torch.rand(shapes[0], dtype=torch.float64) < probability]


@routine("kernels/random.h", on_gpu=False, draws=True)
def draw_integers(shapes: Shapes, low: int, high: int) -> list[Tensor]:
    return [torch.randint(low, high, shapes[0])]


@routine("kernels/random.h", on_gpu=False, draws=True)
def draw_permutation(shapes: Shapes) -> list[Tensor]:
    return [torch.randperm(shapes[0][0])]
