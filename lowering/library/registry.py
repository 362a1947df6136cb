"""The table of routines, by name."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch import Tensor

Shapes = Sequence[Sequence[int]]

ROUTINES: dict[str, Callable[..., Sequence[Tensor]]] = {}


def routine(reference: Callable[..., Sequence[Tensor]]) -> Callable[..., Sequence[Tensor]]:
    ROUTINES[reference.__name__] = reference
    return reference
