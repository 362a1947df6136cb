"""Normalisation layers, whose PyTorch versions ask whether the input is empty or a single value."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from latebind._capture.precision import widened
from latebind._capture.table import form
from latebind._torch_private.symbols import Size, require
from latebind._torch_private.tensor_kinds import open_transforms


def _moments(x: Tensor, dims: list[int]) -> tuple[Tensor, Tensor, Size]:
    """The mean, the biased variance and the count. Over no values they are 0, not NaN."""
    count = math.prod(x.shape[dim] for dim in dims)
    divisor: Size = torch.sym_max(count, 1)
    mean = x.sum(dims, keepdim=True) / divisor
    return mean, (x - mean).square().sum(dims, keepdim=True) / divisor, count


def _by_channel(vector: Tensor, x: Tensor) -> Tensor:
    torch._check(vector.numel() == x.shape[1], lambda: "a normalisation needs one parameter for each channel")
    return widened(vector).reshape(1, x.shape[1], *[1] * (x.dim() - 2))


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * _by_channel(weight, x)
    return x if bias is None else x + _by_channel(bias, x)


def _track(running: Tensor | None, observed: Tensor, momentum: float, count: Size) -> None:
    if running is not None:
        with torch.no_grad():
            has_data = torch.full((), count, device=running.device) > 0
            moved = running * (1 - momentum) + observed.flatten() * momentum
            running.copy_(torch.where(has_data, moved, running))


@form(F.batch_norm)
def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    x = widened(input)
    if training:
        mean, variance, count = _moments(x, [0, *range(2, x.dim())])
        require(count != 1, "Expected more than 1 value per channel when training", ValueError)
        _track(running_mean, mean, momentum, count)
        _track(running_var, variance * count / (count - 1), momentum, count)
    elif running_mean is None or running_var is None:
        raise RuntimeError("running_mean and running_var must be defined in evaluation mode")
    else:  # One multiplication and one addition for each element, as in eager. A convolution can absorb them.
        scale = _affine((_by_channel(running_var, x) + eps).rsqrt(), weight, None)
        shift = _affine(-_by_channel(running_mean, x) * scale, None, bias)
        return (x * scale + shift).to(input.dtype)
    return _affine((x - mean) * (variance + eps).rsqrt(), weight, bias).to(input.dtype)


@form(F.instance_norm)
def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    if not use_input_stats:
        return batch_norm(input, running_mean, running_var, weight, bias, eps=eps)
    if input.dim() < 3:
        return NotImplemented
    x = widened(input)
    mean, variance, count = _moments(x, [*range(2, x.dim())])
    require(count != 1, "Expected more than 1 spatial element when training", ValueError)
    _track(running_mean, mean.mean(0), momentum, count)
    _track(running_var, variance.mean(0) * count / (count - 1), momentum, count)
    return _affine((x - mean) * (variance + eps).rsqrt(), weight, bias).to(input.dtype)


@form(F.group_norm)
def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Any:
    if input.dim() < 2:
        return NotImplemented
    batch, channels, *space = input.shape
    require(channels % num_groups == 0, "Expected number of channels in input to be divisible by num_groups")
    require(math.prod(space) > 0, "Expected HxW to be greater than 0")
    values = batch * channels // num_groups * math.prod(space)
    require(values != 1, "Expected more than 1 value per channel when training", ValueError)
    x = widened(input).reshape(batch, num_groups, channels // num_groups, *space)
    mean, variance, _ = _moments(x, [*range(2, x.dim())])
    normalized = ((x - mean) * (variance + eps).rsqrt()).reshape(input.shape)
    return _affine(normalized, weight, bias).to(input.dtype)


def _inside_transform(_: list[Any]) -> bool:
    """A transform may differentiate a gradient again, and PyTorch's takes the saved moments for constants."""
    return open_transforms() > 0


@form(F.layer_norm, when=_inside_transform)
def layer_norm(
    input: Tensor,
    normalized_shape: Any,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    x = widened(input)
    mean, variance, _ = _moments(x, [*range(-len(normalized_shape), 0)])
    x = (x - mean) * (variance + eps).rsqrt()
    x = x if weight is None else x * weight
    return (x if bias is None else x + bias).to(input.dtype)


form(F.batch_norm, when=_inside_transform)(batch_norm)
form(F.group_norm, when=_inside_transform)(group_norm)
form(F.instance_norm, when=_inside_transform)(instance_norm)
