"""Translates the sizes that PyTorch traced into ours."""

from __future__ import annotations

import functools
import operator
from collections import ChainMap
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch

from latebind.lowering.tensor_ir import sizes
from latebind.lowering.tensor_ir.sizes import Size
from latebind.lowering.tensor_ir.values import dense_order
from latebind.lowering.torch_private import formula, is_data_dependent, known_range, without_stride_floors

_FUNCTIONS: dict[str, Callable[[Size, Size], Size]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "FloorDiv": sizes.floor_div,
    "CleanDiv": sizes.floor_div,
    "Mod": sizes.mod,
    "PythonMod": sizes.mod,
    "Min": sizes.minimum,
    "Max": sizes.maximum,
}


def guarded_minimum(traced: int | torch.SymInt) -> int | None:
    """A lower bound that the tracer's guards enforce for an input's size."""
    if not isinstance(traced, torch.SymInt):
        return traced
    known = None if is_data_dependent(traced) else known_range(traced)
    if known is None or not known.lower.is_Integer or known.lower < 0:
        return None
    return min(int(known.lower), 2)


def _stride_formula(traced: int | torch.SymInt) -> sympy.Expr:
    return without_stride_floors(formula(traced))


def traced_order(tensor: torch.Tensor) -> tuple[int, ...] | None:
    """The order of a dense tensor's dimensions in memory, or None if it has gaps or overlaps."""
    shape = [sympy.expand(_stride_formula(extent)) for extent in tensor.shape]
    return dense_order(shape, [sympy.expand(_stride_formula(stride)) for stride in tensor.stride()])


class TracedSizes:
    def __init__(self) -> None:
        self.known: ChainMap[sympy.Expr, Size] = ChainMap()

    def bind(self, traced: int | torch.SymInt, size: Size) -> None:
        self.known[formula(traced)] = size

    def size(self, traced: int | torch.SymInt) -> Size | None:
        """Our size for a traced one, or None if it holds something that is not bound yet."""
        return self._convert(formula(traced))

    def stride(self, traced: int | torch.SymInt) -> Size | None:
        return self._convert(_stride_formula(traced))

    def _convert(self, traced: sympy.Expr) -> Size | None:
        if traced in self.known:
            return self.known[traced]
        if traced.is_Integer:
            return traced
        kind = type(traced).__name__
        parts: Sequence[Any] = traced.args
        if kind in ("Pow", "PowByNatural") and parts[1].is_Integer and parts[1] > 0:
            kind, parts = "Mul", [parts[0]] * int(parts[1])
        if kind not in _FUNCTIONS:
            return None
        converted = [self._convert(part) for part in parts]
        return None if None in converted else sizes.size(functools.reduce(_FUNCTIONS[kind], converted))
