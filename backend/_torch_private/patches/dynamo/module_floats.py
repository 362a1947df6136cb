"""Treats a module's float attribute as a constant until it is seen to change, even under `dynamic=True`.

Dynamo would pass each `eps` and dropout rate as a tensor, find that an operator needs its value, and
trace the whole frame again.
"""

from __future__ import annotations

from typing import Any

from torch._dynamo import config
from torch._dynamo.variables.builder import VariableBuilder

from latebind._torch_private.patches.gate import Hook, intercept


def install() -> None:
    intercept(VariableBuilder, "wrap_symfloat", _wrap_float)


def _wrap_float(original: Hook, builder: VariableBuilder, value: float) -> Any:
    if not builder.source.guard_source.is_unspecialized_nn_module():
        return original(builder, value)
    with config.patch(assume_static_by_default=True):
        return original(builder, value)
