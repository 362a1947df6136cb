"""Reads the system's clocks."""

from __future__ import annotations

from typing import Any

from latebind.codegen.cpp.routines.registry import Host, prints_call
from latebind.lowering.tensor_ir import ir


@prints_call
def read_clock(host: Host, op: ir.Call, monotonic: bool) -> Any:
    return op.routine, [host.pointer(op.result), host.number(monotonic)]
