"""Gives a finished graph the kind of metadata that `torch.export` gives: input sizes with examples."""

from __future__ import annotations

import functools
from typing import Any

import sympy
import torch
from torch import Tensor

from latebind._export.inputs import Inputs
from latebind._torch_private.fake_tensors import SYMBOLIC, FakeWorld, formula, value_range


class Relabelling:
    def __init__(self, inputs: Inputs) -> None:
        self._inputs, self._world = inputs, FakeWorld()
        self._names: dict[Any, Any] = {}
        self._examples: dict[Any, Any] = {}
        self.ranges: dict[Any, Any] = {}
        self._number = functools.cache(self._make_number)
        self._tensor = functools.cache(self._make_tensor)

    def value(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return (list if isinstance(value, list) else tuple)(map(self.value, value))
        if isinstance(value, Tensor):
            layout = (
                tuple(map(formula, sizes))
                for sizes in (value.shape, value.stride(), [value.storage_offset()])
            )
            return self._tensor(value.dtype, value.device, *layout)
        if isinstance(value, SYMBOLIC):
            kind = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}[type(value)]
            return self._number(formula(value), kind)
        return value

    def declare(self, size: Any) -> None:
        """Makes `.module()` check an input's size, which may be derived from another."""
        if isinstance(size, torch.SymInt):
            self.ranges.setdefault(formula(size), self._world.shape_env.bound_sympy(formula(size)))

    def _make_tensor(self, dtype: torch.dtype, device: torch.device, *layout: Any) -> Tensor:
        sizes, strides, (start,) = ([self._number(expr, int) for expr in part] for part in layout)
        return self._world.stand_in(sizes, strides, start, dtype, device)

    def _make_number(self, expr: Any, kind: type) -> Any:
        for symbol in sorted(expr.free_symbols - self._names.keys(), key=str):
            self._names[symbol] = self._rename(symbol)
        expr = expr.xreplace(self._names)
        has_example = kind is int and expr.free_symbols <= self._examples.keys() and expr.is_polynomial()
        return self._world.number(expr, kind, int(expr.xreplace(self._examples)) if has_example else None)

    def _rename(self, symbol: Any) -> Any:
        if each := self._inputs.symbols.get(symbol):
            symbol = sympy.Symbol(f"s{len(self._examples)}", integer=True)
            bounds, self._examples[symbol] = value_range(each.declared.low, each.declared.high), each.example
        else:
            bounds = self._inputs.world.bounds(symbol)
        self._world.adopt(symbol, bounds, each.example if each else None)
        if symbol.is_integer:
            self.ranges[symbol] = bounds
        return symbol
