"""Makes Dynamo record `_max_seqlen` and `_min_seqlen` in its graph instead of reading the example's."""

from __future__ import annotations

from typing import Any

from torch._dynamo.variables.tensor import TensorVariable

from latebind._torch_private.patches.gate import Hook, intercept

_GETTERS = {"_max_seqlen": "_get_max_seqlen", "_min_seqlen": "_get_min_seqlen"}


def install() -> None:
    intercept(TensorVariable, "dynamic_getattr", _dynamic_getattr)


def _dynamic_getattr(original: Hook, tensor: TensorVariable, translator: Any, name: str) -> Any:
    if tensor.is_nested and name in _GETTERS:
        return tensor.call_method(translator, _GETTERS[name], [], {})
    return original(tensor, translator, name)
