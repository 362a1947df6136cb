"""Lets the check of a factorisation's status be decomposed into an assertion.

AOTAutograd would order it by a token, and so keep it whole.
"""

from __future__ import annotations

from typing import Any

import torch
from torch._higher_order_ops import effects

from latebind._torch_private.patches.gate import Hook, intercept


def install() -> None:
    intercept(effects, "has_effects", _has_effects)


def _has_effects(original: Hook, op: Any, *args: Any, **kwargs: Any) -> bool:
    return op is not torch.ops.aten._linalg_check_errors.default and original(op, *args, **kwargs)
