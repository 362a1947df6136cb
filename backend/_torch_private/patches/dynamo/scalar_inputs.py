"""Treats the value of an input tensor of no dimensions as data, like that of any other tensor.

PyTorch would treat it as it does an input's size: guard on it, and compile again when a guard fails.
"""

from __future__ import annotations

from typing import Any

from torch._dynamo.source import FloatTensorSource, NumpyTensorSource
from torch._subclasses.fake_tensor import FakeTensorConverter

from latebind._torch_private.patches.gate import Hook, intercept


def install() -> None:
    intercept(FakeTensorConverter, "from_real_tensor", _from_real_tensor)


def _from_real_tensor(original: Hook, converter: FakeTensorConverter, *args: Any, **kwargs: Any) -> Any:
    # These tensors stand for numbers of Python's or NumPy's, which are settings rather than data.
    if isinstance(kwargs.get("source"), FloatTensorSource | NumpyTensorSource | None):
        return original(converter, *args, **kwargs)
    was_export, converter.export = converter.export, True  # which it reads for nothing else
    try:
        return original(converter, *args, **kwargs)
    finally:
        converter.export = was_export
