"""The error for a program that needs, while it is traced, a value that only its data can give."""

from __future__ import annotations

from latebind._torch_private.symbols import UndecidedGuard
from latebind.lowering.errors import CaptureError, Location


def refusal(guard: UndecidedGuard, stack_trace: str | None) -> CaptureError:
    return CaptureError(
        f"latebind cannot trace this line as one graph: it needs the value of `{guard.cond}`, "
        "which depends on data.",
        Location.from_stack_trace(stack_trace),
        "A size may depend on data, but a tensor's rank may not.\n"
        "Give squeeze its dimension, or compile without fullgraph=True.",
    )
