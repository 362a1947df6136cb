"""Clock reads."""

from __future__ import annotations

import torch

from latebind.lowering.errors import Unsupported
from latebind.lowering.frontend.builder import Builder
from latebind.lowering.frontend.registry import lowers
from latebind.lowering.tensor_ir import ir
from latebind.lowering.tensor_ir.values import Value


@lowers("latebind::read_clock")
def clock(b: Builder, monotonic: bool) -> Value:
    """As an effect, a read is not merged with another, moved past one, or hoisted out of a loop."""
    if "read_clock" in b.missing_routines:
        raise Unsupported("this target cannot read a clock")
    return b.add(ir.Call([b.value([], torch.int64)], "read_clock", {"monotonic": monotonic})).result
