"""Breaks the graph at a call, such as `tolist`, for which Dynamo itself needs the value of a late size."""

from __future__ import annotations

from typing import Any

from torch._dynamo.exc import Unsupported
from torch._dynamo.symbolic_convert import InstructionTranslatorBase

from latebind._torch_private.patches.gate import Hook, intercept
from latebind._torch_private.symbols import UndecidedGuard


def install() -> None:
    intercept(InstructionTranslatorBase, "call_function", _call_or_break)


def _call_or_break(original: Hook, *args: Any, **kwargs: Any) -> None:
    try:
        original(*args, **kwargs)
    except UndecidedGuard as guard:
        raise Unsupported(f"This call needs the value of `{guard.cond}`, which depends on data.") from guard
