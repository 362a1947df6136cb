"""Fourier transforms of a late length, whose value PyTorch's own would ask for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from latebind._capture.table import Function, form
from latebind._torch_private.symbols import Size, known, require

aten = torch.ops.aten
_DTYPES = (torch.float32, torch.float64, torch.complex64, torch.complex128)


def _normalisation(norm: str | None, forward: bool) -> int:
    """By ATen's numbering: none, by the root of the length, by the length."""
    return {"backward": 2 * (not forward), "ortho": 1, "forward": 2 * forward}[norm or "backward"]


def _pairs(x: Tensor) -> Tensor:
    return torch.view_as_real(x) if x.is_complex() else torch.stack([x, torch.zeros_like(x)], -1)


def _resized(x: Tensor, dim: int, length: Size) -> Tensor:
    """Cut, or padded with zeros."""
    if known(x.shape[dim] == length):
        return x
    if x.is_complex():
        return torch.view_as_complex(_resized(torch.view_as_real(x), dim, length).contiguous())
    padded = torch.cat([x, x.new_zeros(*x.shape[:dim], 1, *x.shape[dim + 1 :])], dim)
    return padded.index_select(dim, torch.arange(length, device=x.device).clamp(max=x.shape[dim]))


def _needs_gradient(x: Tensor) -> bool:
    return x.requires_grad and torch.is_grad_enabled()


def _points(x: Tensor, n: Size | None, dim: int) -> Tensor:
    n = x.shape[dim] if n is None else n
    require(n > 0, "Invalid number of data points")
    return _resized(x, dim, n)


def _complex(x: Tensor, n: Size | None, dim: int, norm: str | None, forward: bool) -> Tensor:
    z = x if x.is_complex() else torch.view_as_complex(_pairs(x))
    return aten._fft_c2c(_points(z, n, dim), [dim], _normalisation(norm, forward), forward)


def _from_real(x: Tensor, n: Size | None, dim: int, norm: str | None) -> Tensor:
    x = _points(x, n, dim)
    if _needs_gradient(x):
        return _resized(_complex(x, None, dim, norm, True), dim, x.shape[dim] // 2 + 1)
    return aten._fft_r2c(x, [dim], _normalisation(norm, True), True)


def _to_real(z: Tensor, n: Size | None, dim: int, norm: str | None) -> Tensor:
    n = 2 * (z.shape[dim] - 1) if n is None else n
    require(n > 0, "Invalid number of data points")
    n = torch.sym_max(n, 0)
    z = _resized(z if z.is_complex() else torch.view_as_complex(_pairs(z)), dim, n // 2 + 1)
    if not _needs_gradient(z):
        return aten._fft_c2r(z, [dim], _normalisation(norm, False), n)
    # A frequency and its mirror image add up to twice the real part of either.
    steps = torch.arange(z.shape[dim], device=z.device).view(-1, *[1] * (z.dim() - dim))
    doubled = torch.view_as_real(z) * (1 + ((steps > 0) & (2 * steps < n)))
    return torch.view_as_real(_complex(torch.view_as_complex(doubled.contiguous()), n, dim, norm, False))[
        ..., 0
    ].clone()


def _transform(
    kind: str, x: Tensor, sizes: Sequence[Size | None], dims: Sequence[int], norm: str | None
) -> Any:
    if not (x.is_floating_point() or x.is_complex()):
        x = x.to(torch.get_default_dtype())
    dims = [dim % max(x.dim(), 1) for dim in dims]
    is_valid = x.dim() and dims and len({*dims}) == len(dims) == len(sizes) and x.dtype in _DTYPES
    if (
        not is_valid
        or norm not in (None, "backward", "ortho", "forward")
        or (kind == "rfft" and x.is_complex())
    ):
        return NotImplemented
    *others, (n, last) = zip(sizes, dims, strict=True)
    if kind == "rfft":
        x = _from_real(x, n, last, norm)
    for size, dim in others:
        x = _complex(x, size, dim, norm, kind in ("fft", "rfft"))
    if kind == "irfft":
        return _to_real(x, n, last, norm)
    return x if kind == "rfft" else _complex(x, n, last, norm, kind == "fft")


def _register(kind: str) -> None:
    def one(input: Tensor, n: Size | None = None, dim: int = -1, norm: str | None = None) -> Any:
        return _transform(kind, input, [n], [dim], norm)

    def several(input: Tensor, s: Any = None, dim: Any = None, norm: str | None = None) -> Any:
        dim = range(-(input.dim() if s is None else len(s)), 0) if dim is None else dim
        dims = [dim] if isinstance(dim, int) else dim
        sizes = [None] * len(dims) if s is None else s
        pairs = zip(sizes, dims, strict=False)
        return _transform(
            kind, input, [input.shape[d] if type(n) is int and n == -1 else n for n, d in pairs], dims, norm
        )

    def two(input: Tensor, s: Any = None, dim: Any = (-2, -1), norm: str | None = None) -> Any:
        return several(input, s, dim, norm)

    variants: dict[str, Function] = {"": one, "2": two, "n": several}
    for suffix, variant in variants.items():
        form(getattr(torch.fft, kind + suffix))(variant)


for _kind in ("fft", "ifft", "rfft", "irfft"):
    _register(_kind)


@form(torch.fft.fftfreq)
def frequencies(n: Size, d: float = 1.0, *, dtype: Any = None, device: Any = None) -> Tensor:
    steps = torch.arange(n, dtype=dtype or torch.get_default_dtype(), device=device)
    return steps.where(steps < (n + 1) // 2, steps - n) / n / d


@form(torch.fft.rfftfreq)
def positive_frequencies(n: Size, d: float = 1.0, *, dtype: Any = None, device: Any = None) -> Tensor:
    return torch.arange(n // 2 + 1, dtype=dtype or torch.get_default_dtype(), device=device) / n / d
