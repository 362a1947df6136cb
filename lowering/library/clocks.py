"""Reads the host's clocks."""

from __future__ import annotations

import time

import torch
from torch import Tensor

from latebind.lowering.library.registry import Shapes, routine


@routine("kernels/clock.h", on_gpu=False, is_impure=True)
def read_clock(shapes: Shapes, monotonic: bool) -> list[Tensor]:
    """In nanoseconds."""
    return [torch.tensor(time.monotonic_ns() if monotonic else time.time_ns())]
