"""Runs a fallback in ATen, on behalf of a compiled program."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from latebind.lowering.tensor_ir import ir
from latebind.lowering.tensor_ir.expr import Expr
from latebind.lowering.tensor_ir.interpreter import results_of
from latebind.lowering.tensor_ir.printer import operator_name
from latebind.lowering.tensor_ir.values import Value, dense_order


def aten_fallback(op: ir.Fallback) -> Callable[[Sequence[Any]], list[torch.Tensor]]:
    """A function from the values of `op.operands` to its results, laid out as the program expects."""
    orders = [dense_order(result.shape, result.strides or ()) for result in op.tensors]
    expected = list(zip(op.tensors, orders, strict=True))

    def run(operands: Sequence[Any]) -> list[torch.Tensor]:
        given = iter(operands)
        args, kwargs = ir.map_leaves(
            lambda x: next(given) if isinstance(x, Value | Expr) else x, (op.args, op.kwargs)
        )
        results = results_of(op.target(*args, **kwargs))
        if not expected:  # It ran for its effect, as a copy into an input does.
            return []
        if len(results) != len(expected):
            raise _disagreement(op, f"{len(results)} results", f"{len(expected)}")
        return [_as_traced(op, result, *form) for result, form in zip(results, expected, strict=True)]

    return run


def _as_traced(op: ir.Fallback, result: Any, value: Value, order: Sequence[int] | None) -> torch.Tensor:
    if not isinstance(result, torch.Tensor):
        return torch.tensor(result, dtype=value.dtype, device="cpu")
    if (result.dtype, result.dim(), result.device.type) != (value.dtype, value.rank, value.device.type):
        got = f"a {result.dim()}-d {result.dtype} tensor on {result.device.type}"
        raise _disagreement(op, got, f"a {value.rank}-d {value.dtype} one on {value.device.type}")
    result = result.resolve_conj().resolve_neg()
    if order is None or _is_dense(result, order):
        return result
    return torch.empty_permuted(result.shape, list(order), dtype=result.dtype, device=result.device).copy_(
        result
    )


def _is_dense(tensor: torch.Tensor, order: Sequence[int]) -> bool:
    shape, strides, step = tensor.shape, tensor.stride(), 1
    for dim in reversed(order):
        if shape[dim] > 1 and strides[dim] != step:
            return tensor.numel() == 0
        step *= shape[dim]
    return True


def _disagreement(op: ir.Fallback, got: str, traced: str) -> RuntimeError:
    where = f"\n{op.location.describe()}" if op.location else ""
    return RuntimeError(
        f"{operator_name(op.target)} returned {got}, but its fake function gave {traced}{where}"
    )
