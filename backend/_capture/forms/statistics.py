"""Statistics that ask about their sizes, most of them only in their gradient formulas."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from latebind._capture.precision import widened
from latebind._capture.table import dense, form, late
from latebind._torch_private.symbols import match_sizes, require

_ONE_X_EACH = "there must be one `x` value for each sample point"


def _differentiated(arguments: list[Any]) -> bool:
    return (
        torch.is_grad_enabled()
        and any(getattr(x, "requires_grad", False) for x in arguments)
        and late(arguments)
    )


def _register_spread(name: str) -> None:
    @form(name, when=_differentiated)
    def spread(
        input: Tensor,
        dim: Any = None,
        unbiased: bool = True,
        keepdim: bool = False,
        *,
        correction: Any = None,
    ) -> Any:
        if input.is_complex() or input.dim() == 0:
            return NotImplemented
        if isinstance(dim, bool):
            dim, unbiased = None, dim
        dims = [dim] if isinstance(dim, int) else list(dim or range(input.dim()))
        x = widened(input)
        count = x.new_full((), math.prod(x.shape[each] for each in dims))
        freedom = (count - (int(unbiased) if correction is None else correction)).clamp_min(0)
        centred = x - x.mean(dims, keepdim=True)
        if name.startswith("var"):
            result = centred.square().sum(dims, keepdim) / freedom
        else:  # like std's, the norm's gradient is 0 where all values are equal
            result = torch.linalg.vector_norm(centred, dim=dims, keepdim=keepdim) / freedom.sqrt()
        result = result.to(input.dtype)
        return (result, input.mean(dims, keepdim)) if name.endswith("mean") else result


for _name in ("std", "std_mean", "var", "var_mean"):
    _register_spread(_name)


@form("trace", when=dense)
def trace(input: Tensor) -> Any:
    return input.diagonal().sum() if input.dim() == 2 else NotImplemented


@form("trapezoid", "trapz")
def trapezoid(y: Tensor, x: Tensor | None = None, *, dx: Any = 1, dim: int = -1) -> Any:
    if not y.is_floating_point() or (x is not None and x.dim() not in (1, y.dim())):
        return NotImplemented
    y = y.movedim(dim, -1)
    if x is not None and x.dim() == 1:
        require((x.shape[0] == y.shape[-1]) | (y.shape[-1] == 0), _ONE_X_EACH)
    widths = dx if x is None else (x if x.dim() == 1 else x.movedim(dim, -1)).diff()
    return ((y[..., 1:] + y[..., :-1]) * widths).sum(-1) / 2


@form("cumulative_trapezoid")
def cumulative_trapezoid(y: Tensor, x: Tensor, *, dim: int = -1) -> Any:
    if x.dim() == 1 and y.dim():
        match_sizes(x.shape, [y.shape[dim]], _ONE_X_EACH)
    return NotImplemented
