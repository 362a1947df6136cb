"""ATen refuses a number that the dtype it is converted to cannot hold, as in `fill_` or `clamp`."""

from __future__ import annotations

from typing import Any

import torch

from latebind.lowering.frontend import python_floats
from latebind.lowering.frontend.builder import Builder
from latebind.lowering.tensor_ir import bounds, scalar
from latebind.lowering.tensor_ir.expr import FALSE, TRUE, Convert, Expr, Load
from latebind.lowering.tensor_ir.values import Value


def check_converts(b: Builder, number: Any, dtype: torch.dtype, unless: Expr = FALSE) -> None:
    """`number` may be a 0-d tensor, or None for an argument that was left out."""
    if number is not None:
        value = number[()] if isinstance(number, Value) else scalar.lift(number)
        message = f"value cannot be converted to type {dtype} without overflow"
        b.check(_fits(value, dtype) | unless, message)


def _limits(dtype: torch.dtype) -> tuple[Any, Any]:
    if dtype == torch.bool:
        return 0, 1
    info = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    return info.min, info.max


def _stored_dtype(value: Expr) -> torch.dtype:
    if isinstance(value, Convert) and value.target in (torch.int64, torch.float64):
        is_widened = value.operand.dtype.is_floating_point == value.target.is_floating_point
        return _stored_dtype(value.operand) if is_widened else value.target
    return value.value.dtype if isinstance(value, Load) else value.dtype


def _fits(value: Expr, dtype: torch.dtype) -> Expr:
    (low, high), source = _limits(dtype), _stored_dtype(value)
    holds_every_value = low <= _limits(source)[0] and _limits(source)[1] <= high
    if dtype == torch.bool or (holds_every_value and torch.can_cast(source, dtype)):
        return TRUE
    if source.is_floating_point or dtype.is_floating_point:
        real = scalar.cast(value, torch.float64)
        in_range = (real >= float(low)) & (real <= float(high))
        return in_range | ~python_floats.is_finite(real) if dtype.is_floating_point else in_range
    whole = scalar.cast(value, torch.int64)
    if bounds.magnitude(whole) <= high:
        return TRUE
    # An unsigned dtype takes a negative integer as its two's complement.
    return (whole >= (low or -high)) & (whole <= high)
