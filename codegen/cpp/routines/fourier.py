"""Fourier transforms."""

from __future__ import annotations

from typing import Any

from latebind.codegen.cpp.routines.registry import CALLS, Host
from latebind.lowering.tensor_ir import ir
from latebind.lowering.tensor_ir.values import Value


def _fourier(host: Host, op: ir.Call, rows: Value, **how: Any) -> Any:
    signal = op.result if op.routine == "fft_real_inverse" else rows
    numbers = map(host.number, (*signal.shape[:2], *how.values()))
    return host.typed(op.routine, rows), ["host", host.pointer(op.result), host.pointer(rows), *numbers]


for _name in ("fft_complex", "fft_real_forward", "fft_real_inverse"):
    CALLS[_name] = _fourier
