"""Saves part of a package's state in the host's undo log."""

from __future__ import annotations

from typing import Any

from latebind.codegen.cpp.routines.registry import Host, prints_call
from latebind.lowering.tensor_ir import ir
from latebind.lowering.tensor_ir.values import Value


@prints_call
def save_for_undo(host: Host, op: ir.Call, state: Value, starts: Value, length: int) -> Any:
    saved = [host.pointer(state), host.number(state.numel)]
    return op.routine, ["host", *saved, host.pointer(starts), *map(host.number, (starts.numel, length))]
