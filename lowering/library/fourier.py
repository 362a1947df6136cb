"""Fourier transforms."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from latebind.lowering.library.registry import Shapes, routine


def _transformed(shapes: Shapes, rows: Tensor, scale: float, transform: Callable[[], Tensor]) -> list[Tensor]:
    if len(rows) == 0:  # MKL refuses an empty batch.
        return [rows.new_empty(shapes[0])]
    result = transform() * scale
    return [torch.view_as_real(result) if result.is_complex() else result]


@routine("kernels/fft/fft.h")
def fft_complex(shapes: Shapes, rows: Tensor, inverse: bool, scale: float) -> list[Tensor]:
    """Of contiguous [rows, n, 2]. Like the other transforms, it is normalised by `scale` alone."""
    z = torch.complex(*rows.unbind(2))
    return _transformed(
        shapes, rows, scale, lambda: torch.fft.ifft(z, norm="forward") if inverse else torch.fft.fft(z)
    )


@routine("kernels/fft/fft.h")
def fft_real_forward(shapes: Shapes, rows: Tensor, scale: float) -> list[Tensor]:
    return _transformed(shapes, rows, scale, lambda: torch.fft.rfft(rows))


@routine("kernels/fft/fft.h")
def fft_real_inverse(shapes: Shapes, rows: Tensor, scale: float) -> list[Tensor]:
    z = torch.complex(*rows.unbind(2))
    return _transformed(shapes, rows, scale, lambda: torch.fft.irfft(z, shapes[0][1], norm="forward"))
