"""Matrix products."""

from __future__ import annotations

from torch import Tensor

from latebind.lowering.library.registry import Shapes, routine


@routine
def matmul(_: Shapes, left: Tensor, right: Tensor, bias: Tensor | None, frozen: bool) -> list[Tensor]:
    """[B, M, K] by [B, K, N], of any strides. If `frozen`, `right` and `bias` may be packed once."""
    return [left @ right if bias is None else left @ right + bias]
