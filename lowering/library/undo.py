"""Saves what a scatter is about to overwrite in a package's state."""

from __future__ import annotations

from torch import Tensor

from latebind.lowering.library.registry import Shapes, routine


@routine("kernels/undo.h", on_gpu=False, is_impure=True)
def save_for_undo(shapes: Shapes, state: Tensor, starts: Tensor, length: int) -> list[Tensor]:
    """The host keeps `length` elements of the state's memory from each start that is not negative."""
    return []
