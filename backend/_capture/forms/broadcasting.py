"""Broadcasting between sizes of which tracing cannot tell whether they are equal or 1.

PyTorch assumes that they are equal. These forms stretch the operands first, so that it sees equal sizes.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from latebind._capture.table import Function, form, function_variants, shape_rule
from latebind._torch_private.patches.shapes.size_listener import note_broadcast
from latebind._torch_private.symbols import Size, is_late, is_max_times_min_of, known, require
from latebind._torch_private.tensor_kinds import open_transforms

aten = torch.ops.aten

_ELEMENTWISE = """
    add addcdiv addcmul arctan2 atan2 bitwise_and bitwise_left_shift bitwise_or bitwise_right_shift
    bitwise_xor clamp clamp_max clamp_min clip complex copysign div divide eq float_power floor_divide fmax
    fmin fmod gcd ge greater greater_equal gt heaviside hypot isclose lcm ldexp le lerp less less_equal
    logaddexp logaddexp2 logical_and logical_or logical_xor lt masked_fill max maximum min minimum mul
    multiply ne nextafter not_equal polar pow remainder rsub sub subtract true_divide where xlogy
"""
_ARITHMETIC = "add and div floordiv lshift mod mul or pow rshift sub truediv xor"
_COMPARISONS = ("eq", "ge", "gt", "le", "lt", "ne")
_LOSSES: list[Function] = [F.huber_loss, F.l1_loss, F.mse_loss, F.smooth_l1_loss]
_DISTANCES: list[Function] = [F.cosine_similarity, F.pairwise_distance, torch.dist]

ELEMENTWISE = function_variants(
    *_ELEMENTWISE.split(),
    *(f"__{side}{name}__" for name in _ARITHMETIC.split() for side in ("", "r")),
    *(f"__{name}__" for name in _COMPARISONS),
)
IN_PLACE = function_variants(
    "copy_", *(f"{name}_" for name in _ELEMENTWISE.split()), *(f"__i{name}__" for name in _ARITHMETIC.split())
)


def common_size(first: Size, second: Size) -> Size:
    """The size to which two sizes broadcast, if they do."""
    note_broadcast(first, second)
    if known(first == second) or known(second == 1):
        return first
    if known(first == 1):
        return second
    for size, other in ((first, second), (second, first)):
        if not is_late(size) or known(size != 1) or is_max_times_min_of(size, other):
            return size
    # The larger one, except that 0 prevails over 1.
    return torch.sym_max(first, second) * torch.sym_min(torch.sym_min(first, second), 1)


def common_shape(*shapes: Sequence[Size]) -> list[Size]:
    rank = max(map(len, shapes))
    aligned = ([1] * (rank - len(shape)) + list(shape) for shape in shapes)
    return [functools.reduce(common_size, sizes) for sizes in zip(*aligned, strict=True)]


def _doubtful_dims(x: Tensor, shape: Sequence[Size]) -> list[int]:
    """The dimensions, from the end, that only the data decide whether to stretch."""
    for size, target in zip(reversed(x.shape), reversed(shape), strict=False):
        note_broadcast(size, target)
    return [
        dim
        for dim in range(-min(x.dim(), len(shape)), 0)
        if is_late(x.shape[dim], shape[dim])
        and not any(map(known, (shape[dim] == -1, x.shape[dim] == shape[dim], x.shape[dim] == 1)))
    ]


def stretch(x: Tensor, shape: Sequence[Size]) -> Tensor:
    """Give the doubtful dimensions their size in `shape`. The rest broadcast without a guard."""
    for dim in _doubtful_dims(x, shape):
        size = x.shape[dim]
        require((size == shape[dim]) | (size == 1), "sizes that are broadcast must be equal or 1")
        if open_transforms():  # They take no such autograd.Function.
            x = x.index_select(dim, torch.arange(shape[dim], device=x.device) * _step(size))
        else:
            x = _Stretch.apply(x, dim, shape[dim])
    return x


def _step(size: Size) -> Size:
    """1 to walk along a dimension of this size, 0 to repeat its only element."""
    return torch.sym_min(torch.sym_max(size - 1, 0), 1)


class _Stretch(torch.autograd.Function):
    """`expand`, whose own gradient would have to know whether it repeated anything."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int, size: Size) -> Tensor:
        ctx.dim, ctx.shape = dim, x.shape
        shape = list(x.shape)
        shape[dim] = size
        return aten.expand.default(x, shape).clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        sources = torch.arange(grad.shape[ctx.dim], device=grad.device) * _step(ctx.shape[ctx.dim])
        return grad.new_zeros(ctx.shape).index_add(ctx.dim, sources, grad), None, None


@shape_rule(aten.expand.default)
def expand_shape(x: Tensor, size: Sequence[Size], *, implicit: bool = False) -> Any:
    doubtful = _doubtful_dims(x, size)
    if not doubtful:
        return NotImplemented
    sure = [-1 if dim in doubtful else size[dim] for dim in range(-len(size), 0)]
    x = x.expand(sure)
    shape, strides = list(x.shape), list(x.stride())
    for dim in doubtful:
        shape[dim], strides[dim] = size[dim], strides[dim] * _step(shape[dim])
    return x.as_strided(shape, strides)


@form("expand", "broadcast_to")
def expand(input: Tensor, *sizes: Any, size: Any = None) -> Any:
    shape = size or (sizes[0] if len(sizes) == 1 and isinstance(sizes[0], Sequence) else sizes)
    return stretch(input, shape).expand(shape) if _doubtful_dims(input, shape) else NotImplemented


@form("expand_as")
def expand_as(input: Tensor, other: Tensor) -> Tensor:
    return input.expand(other.shape)


@form("broadcast_tensors")
def broadcast_tensors(*tensors: Tensor) -> tuple[Tensor, ...]:
    shape = common_shape(*(x.shape for x in tensors))
    return tuple(x.expand(shape) for x in tensors)


def _register_stretching(function: Function, in_place: bool) -> None:
    @form(function)
    def stretch_operands(*args: Any, **kwargs: Any) -> Any:
        operands = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
        if len(operands) < 2 or "out" in kwargs:
            return NotImplemented
        shape = operands[0].shape if in_place else common_shape(*(x.shape for x in operands))
        if not any(_doubtful_dims(x, shape) for x in operands):
            return NotImplemented

        def fit(x: Any) -> Any:
            return stretch(x, shape) if isinstance(x, Tensor) else x

        return function(*map(fit, args), **{name: fit(x) for name, x in kwargs.items()})


for _function in (*ELEMENTWISE, *_LOSSES, *_DISTANCES):
    _register_stretching(_function, in_place=False)
for _function in IN_PLACE:
    _register_stretching(_function, in_place=True)


@form("matmul", "__matmul__")
def matmul(input: Tensor, other: Tensor) -> Any:
    batch = common_shape(input.shape[:-2], other.shape[:-2])
    shapes = [(*batch, *x.shape[-2:]) for x in (input, other)]
    if not (_doubtful_dims(input, shapes[0]) or _doubtful_dims(other, shapes[1])):
        return NotImplemented
    return stretch(input, shapes[0]) @ stretch(other, shapes[1])


@form("repeat_interleave")
def repeat_interleave(input: Tensor, repeats: Any, dim: int | None = None, **rest: Any) -> Any:
    if not (isinstance(repeats, Tensor) and repeats.dim() == 1 and input.dim()):
        return NotImplemented
    shape = [input.numel() if dim is None else input.shape[dim]]
    if not _doubtful_dims(repeats, shape):
        return NotImplemented
    return input.repeat_interleave(stretch(repeats, shape), dim, **rest)


@form("prelu")
def prelu(input: Tensor, weight: Tensor) -> Any:
    if not (input.dim() > 1 and weight.dim() == 1 and input.dtype == weight.dtype):
        return NotImplemented
    channels = input.shape[1:2]
    if not _doubtful_dims(weight, channels):
        return NotImplemented
    slopes = stretch(weight, channels).view(*channels, *[1] * (input.dim() - 2))
    return torch.where(input > 0, input, input.masked_fill(input > 0, 0) * slopes)
