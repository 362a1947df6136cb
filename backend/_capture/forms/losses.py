"""Losses whose traced formulas fail otherwise than eager does."""

from __future__ import annotations

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from latebind._capture.table import form
from latebind._torch_private.symbols import require


@form(F.cross_entropy)
def cross_entropy(input: Tensor, *_: Any, label_smoothing: float = 0.0, **__: Any) -> Any:
    """Smoothing divides by the number of classes, which would fail before the targets are checked."""
    if label_smoothing and input.dim():
        require(input.shape[min(input.dim() - 1, 1)] > 0, "there are no classes to smooth over", IndexError)
    return NotImplemented
