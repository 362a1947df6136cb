"""Answers `is_contiguous()` for a tensor of late size with whether it is contiguous at every size.

A tensor that is contiguous only while it is empty or one element wide counts as not contiguous, which
at worst costs the caller a copy.
"""

from __future__ import annotations

from typing import Any

import torch
from torch._dynamo.variables import ConstantVariable, TensorVariable
from torch._prims_common import is_contiguous_for_memory_format_or_false

from latebind._torch_private.patches.gate import Hook, intercept
from latebind._torch_private.symbols import is_late


def install() -> None:
    intercept(TensorVariable, "call_method", _call_method)


def _call_method(original: Hook, tensor: TensorVariable, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
    if name == "is_contiguous" and is_late(fake := tensor.as_proxy().node.meta["example_value"]):
        given = [value.as_python_constant() for value in (*args, *kwargs.values())]
        layout = given[0] if given else torch.contiguous_format
        return ConstantVariable.create(is_contiguous_for_memory_format_or_false(fake, memory_format=layout))
    return original(tensor, tx, name, args, kwargs)
