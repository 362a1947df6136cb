"""What Dynamo would make of a frame's inputs: which sizes vary, and how it checks a tensor."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards
from torch._dynamo import config
from torch.utils._sympy.printers import PythonPrinter

# What the text of a size's formula may name.
PYTHON_NAMES: dict[str, Any] = {"math": math, "torch": torch}
_DYNAMIC_MARKS = ("dynamic", "weak_dynamic", "propagated_dynamic", "unbacked")


def are_dynamic_at_first() -> bool:
    return not config.assume_static_by_default


def become_dynamic() -> bool:
    return bool(config.automatic_dynamic_shapes) or are_dynamic_at_first()


def dynamic_dims(tensor: Tensor) -> set[int]:
    """Those that the user or an earlier graph has marked."""
    return {dim for mark in _DYNAMIC_MARKS for dim in getattr(tensor, f"_dynamo_{mark}_indices", ())}


def static_dims(tensor: Tensor) -> set[int]:
    return set(getattr(tensor, "_dynamo_static_indices", ()))


def tensor_check(
    tensors: Sequence[Tensor], varying: Sequence[Sequence[bool]], are_dense: Sequence[bool]
) -> Callable[..., bool]:
    """A test that tensors are of the same kinds as these, and that no two are one.

    The strides of a dense tensor of fixed shape are compared too.
    """
    sizes: Any = [
        [None if varies else size for size, varies in zip(x.shape, dims, strict=True)]
        for x, dims in zip(tensors, varying, strict=True)
    ]
    strides: Any = [
        list(x.stride()) if is_dense and not any(dims) else [None] * x.dim()
        for x, dims, is_dense in zip(tensors, varying, are_dense, strict=True)
    ]
    return TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


def as_python(formula: Any) -> str:
    return PythonPrinter().doprint(formula)
