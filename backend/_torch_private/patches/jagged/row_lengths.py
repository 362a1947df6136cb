"""Computes a jagged tensor's longest and shortest row in the graph when they are not cached."""

from __future__ import annotations

from typing import Any

from torch.nested._internal.nested_tensor import NestedTensor

from latebind._torch_private.jagged import Jagged
from latebind._torch_private.patches.gate import Hook, intercept


def install() -> None:
    intercept(NestedTensor, "_get_max_seqlen", _longest)
    intercept(NestedTensor, "_get_min_seqlen", _shortest)


def _longest(original: Hook, tensor: NestedTensor) -> Any:
    return Jagged.of(tensor).measure("max_seqlen")


def _shortest(original: Hook, tensor: NestedTensor) -> Any:
    return Jagged.of(tensor).measure("min_seqlen")
