"""Windows and resizing, whose PyTorch versions check their sizes in branches, or not while tracing."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from latebind._capture.table import Function, form
from latebind._torch_private.symbols import Size, is_late, known, require


def _per_dim(value: Any, dims: int) -> list[Any]:
    return list(value) if isinstance(value, Sequence) else [value] * dims


@form("conv1d", "conv2d", "conv3d")
def check_convolution(
    input: Tensor, weight: Tensor, bias: Any = None, stride: Any = 1, padding: Any = 0, *_: Any, **__: Any
) -> Any:
    """Eager refuses an image smaller than its filter. Knowing that, tracing sees that no result is empty."""
    dims = weight.dim() - 2
    if dims > 0 and not isinstance(padding, str):
        margins = _per_dim(padding, dims)
        for size, taps, margin in zip(input.shape[-dims:], weight.shape[2:], margins, strict=False):
            if is_late(size):
                torch._check(size + 2 * margin >= taps, lambda: "the filter is larger than the padded input")
    return NotImplemented


@form(torch.max_pool1d_with_indices)
def max_pool1d_with_indices(
    input: Tensor,
    kernel_size: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> tuple[Tensor, ...]:
    settings = zip((1, 1, 0, 1), (kernel_size, stride or kernel_size, padding, dilation), strict=True)
    in_two_dims = [[neutral, *_per_dim(setting, 1)] for neutral, setting in settings]
    pooled = torch.ops.aten.max_pool2d_with_indices(input.unsqueeze(-2), *in_two_dims, ceil_mode)
    return tuple(x.squeeze(-2) for x in pooled)


@form(torch.max_pool1d)
def max_pool1d(*args: Any, **kwargs: Any) -> Tensor:
    return max_pool1d_with_indices(*args, **kwargs)[0]


@form(torch.adaptive_max_pool1d)
def adaptive_max_pool1d(input: Tensor, output_size: Any) -> tuple[Tensor, ...]:
    require(input.shape[-1] > 0, "adaptive_max_pool1d() needs a non-empty last dimension")
    pooled = torch.ops.aten.adaptive_max_pool2d(input.unsqueeze(-2), [1, *_per_dim(output_size, 1)])
    return tuple(x.squeeze(-2) for x in pooled)


@form(torch.adaptive_avg_pool1d)
def adaptive_avg_pool1d(input: Tensor, output_size: Any) -> Tensor:
    return F.adaptive_avg_pool2d(input.unsqueeze(-2), (1, _per_dim(output_size, 1)[0])).squeeze(-2)


def _register_adaptive_average(function: Function, dims: int, operator: Function) -> None:
    @form(function)
    def adaptive_average(input: Tensor, output_size: Any) -> Any:
        if input.dim() - dims not in (1, 2):
            return NotImplemented
        space = input.shape[-dims:]
        sizes = [
            old if new is None else new for old, new in zip(space, _per_dim(output_size, dims), strict=True)
        ]
        if all(known(size == 1) for size in sizes):
            return input.mean(list(range(-dims, 0)), keepdim=True)
        require(math.prod(space) > 0, "adaptive pooling needs non-empty spatial dimensions")
        return operator(input, sizes)


_register_adaptive_average(F.adaptive_avg_pool2d, 2, torch.ops.aten._adaptive_avg_pool2d)
_register_adaptive_average(F.adaptive_avg_pool3d, 3, torch.ops.aten._adaptive_avg_pool3d)


@form(F.interpolate)
def check_interpolation(
    input: Tensor, size: Size = None, scale_factor: Any = None, *_: Any, **__: Any
) -> Any:
    """PyTorch traces interpolation as gathers, and leaves out the checks of its kernels."""
    space = input.shape[2:]
    sizes = [*input.shape[1:], *(() if size is None else _per_dim(size, len(space)))]
    if scale_factor is not None:
        scales = _per_dim(scale_factor, len(space))
        sizes += [
            old * scale for old, scale in zip(space, scales, strict=False) if not isinstance(scale, Tensor)
        ]
    for each in sizes:
        if not isinstance(each, Tensor):
            require(each >= 1, "Input and output sizes of an interpolation should be greater than 0")
    return NotImplemented
