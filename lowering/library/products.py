"""Matrix products."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from latebind.lowering.library.epilogue import finish
from latebind.lowering.library.registry import Shapes, routine


@routine
def matmul(
    _: Shapes,
    left: Tensor,
    right: Tensor,
    bias: Tensor | None,
    frozen: bool,
    epilogue: dict[str, Any] | None = None,
) -> list[Tensor]:
    """[B, M, K] by [B, K, N], of any strides. If `frozen`, `right` and `bias` may be packed once."""
    return [finish(left @ right if bias is None else left @ right + bias, **epilogue or {})]
