"""On a graph break inside a loop, compiles the code before the loop where Dynamo would skip the frame."""

from __future__ import annotations

from typing import Any

from torch._dynamo.exc import Unsupported
from torch._dynamo.symbolic_convert import InstructionTranslatorBase

from latebind._torch_private.patches.gate import Hook, intercept


def install() -> None:
    intercept(InstructionTranslatorBase, "raise_loop_graph_break", _break_at_last_checkpoint)


def _break_at_last_checkpoint(original: Hook, *args: Any, **kwargs: Any) -> None:
    try:
        original(*args, **kwargs)
    except Unsupported as error:
        error.skip_frame = False
        raise
