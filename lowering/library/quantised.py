"""Products of int8 tensors, summed exactly.

A scale or a zero point is a number, or a tensor with one for each sample or output channel. With an
`inverse_scale` the result is quantised to int8. `low` and `high` then clamp it. The weights, their parameters
and the bias are computed from `constants` alone.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from latebind.lowering.library.registry import Shapes, routine


def _leading(parameter: Tensor | float, rank: int) -> Tensor:
    """Shaped to broadcast from the front."""
    tensor = torch.as_tensor(parameter)
    return tensor.reshape([*tensor.shape, *[1] * (rank - tensor.dim())])


def _centred(integers: Tensor, zero: Tensor | int) -> Tensor:
    return integers.double() - _leading(zero, integers.dim())


def _finished(
    sums: Tensor,
    input_scale: Tensor | float,
    weight_scale: Tensor | float,
    bias: Tensor | None,
    inverse_scale: float | None,
    output_zero: int | None,
    low: float,
    high: float,
    **_: Any,
) -> Tensor:
    """`sums` has its channels last."""
    unit = _leading(input_scale, sums.dim()).double() * weight_scale
    real = (sums * unit + (0 if bias is None else bias)).float()
    if inverse_scale is None or output_zero is None:
        return real.clamp(low, high)
    return ((real * inverse_scale).round() + output_zero).clamp(low, high).to(torch.int8)


@routine("kernels/int8/int8_linear.h", on_gpu=False, xnnpack_on=("aarch64", "x86_64"))
def int8_linear(
    _: Shapes, input: Tensor, input_zero: Any, weight: Tensor, weight_zero: Any, **rest: Any
) -> list[Tensor]:
    """[B, M, K], dense, by the transpose of [N, K]."""
    return [_finished(_centred(input, input_zero) @ _centred(weight, weight_zero).T, **rest)]


@routine("kernels/int8/int8_convolution.h", on_gpu=False, xnnpack_on=("aarch64", "x86_64"))
def int8_convolution(
    shapes: Shapes,
    input: Tensor,
    input_zero: Any,
    weight: Tensor,
    weight_zero: Any,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    **rest: Any,
) -> list[Tensor]:
    """Of channels-last [N, C, 1, H, W]."""
    if 0 in shapes[0]:
        sums = torch.empty(shapes[0], dtype=torch.float64)
    else:
        operands = _centred(input, input_zero), _centred(weight, weight_zero)
        sums = torch.conv3d(*operands, None, stride, padding, dilation, groups)
    return [_finished(sums.movedim(1, -1), **rest).movedim(-1, 1)]
