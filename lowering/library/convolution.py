"""Convolutions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.grad import conv3d_weight

from latebind.lowering.library.epilogue import finish
from latebind.lowering.library.registry import Shapes, routine


def _fitted(volumes: Tensor, extents: Sequence[int]) -> Tensor:
    """Volumes cropped or padded with zeros at their far ends."""
    amounts = [new - old for new, old in zip(extents, volumes.shape[2:], strict=True)]
    return torch.nn.functional.pad(volumes, [side for after in reversed(amounts) for side in (0, after)])


@routine("kernels/convolution/convolution.h", xnnpack_on=("aarch64",))
def convolution(
    shapes: Shapes,
    images: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    transposed: bool,
    frozen: bool,
    epilogue: dict[str, Any] | None = None,
    **how: Any,
) -> list[Tensor]:
    """Of channels-last [N, C, D, H, W]. The result's shape implies the output padding."""
    if 0 in shapes[0]:
        return [images.new_empty(shapes[0])]
    if transposed:
        front, top, left = how.pop("padding")
        result = _fitted(
            torch.conv_transpose3d(images, weight, **how)[..., front:, top:, left:], shapes[0][2:]
        )
        result = result if bias is None else result + bias[:, None, None, None]
    else:
        result = torch.conv3d(images, weight, bias, **how)
    steps = {name: x.movedim(1, -1) if name == "residual" else x for name, x in (epilogue or {}).items()}
    return [finish(result.movedim(1, -1), **steps).movedim(-1, 1)]


@routine("kernels/convolution/convolution_gradient.h")
def convolution_weight_gradient(shapes: Shapes, grad: Tensor, images: Tensor, **how: Any) -> list[Tensor]:
    return [conv3d_weight(images, shapes[0], grad, **how)]
