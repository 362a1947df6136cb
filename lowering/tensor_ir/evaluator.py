"""Evaluates scalar expressions with PyTorch, at every point of a domain at once."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from latebind.lowering.tensor_ir import dtypes, sizes
from latebind.lowering.tensor_ir.expr import (
    Affine,
    Apply,
    Const,
    Convert,
    Division,
    Expr,
    Failure,
    Guard,
    Index,
    Load,
    Reduce,
    Require,
    Var,
)
from latebind.lowering.tensor_ir.functions import FUNCTIONS
from latebind.lowering.tensor_ir.sizes import Size, Symbol
from latebind.lowering.tensor_ir.values import Value


def raise_failure(failure: Failure, shown: Sequence[int] = ()) -> None:
    message = functools.reduce(
        lambda text, number: text.replace("{}", str(number), 1), shown, failure.message
    )
    raise failure.error(f"{message}\n{failure.location.describe()}" if failure.location else message)


@dataclass
class Evaluator:
    """Each loop variable has an axis of its own, counted from the last, so results broadcast."""

    tensors: Mapping[Value, Tensor]
    symbols: Mapping[Symbol, int]
    axes: dict[Var, Tensor] = field(default_factory=dict)
    # The points at which loads and failures count: those that no guard or filter excludes.
    active: Tensor = field(default_factory=lambda: torch.tensor(True))
    done: dict[Expr, Tensor] = field(default_factory=dict)

    def size(self, size: Size) -> int:
        return dtypes.wrap_integer(sizes.evaluate(size, self.symbols), torch.int64)

    def over(self, variables: Sequence[Var]) -> Evaluator:
        """Adds loops. The first of `variables` gets the leading axis."""
        axes, active = dict(self.axes), self.active
        for var in reversed(variables):
            axes[var] = torch.arange(self.size(var.extent)).view(-1, *[1] * active.dim())
            active = active & torch.ones_like(axes[var], dtype=torch.bool)
        return replace(self, axes=axes, active=active, done={})

    def only(self, condition: Tensor) -> Evaluator:
        return replace(self, active=self.active & condition, done={})

    def everywhere(self, expr: Expr) -> Tensor:
        return self(expr).expand(self.active.shape)

    def __call__(self, expr: Expr) -> Tensor:
        if expr not in self.done:
            self.done[expr] = self._evaluate(expr)
        return self.done[expr]

    def _evaluate(self, expr: Expr) -> Tensor:
        match expr:
            case Const(value, dtype):
                return torch.tensor(value, dtype=dtype)
            case Var():
                return self.axes[expr]
            case Affine(terms, constant):
                parts = (self(atom) * self.size(scale) for atom, scale in terms)
                return sum(parts, torch.tensor(self.size(constant)))
            case Division(position, divisor, remainder):
                divide = torch.remainder if remainder else torch.floor_divide
                return divide(self(position), max(self.size(divisor), 1))
            case Load(value, indices):
                return self._load(self.tensors[value], [self(index) for index in indices])
            case Apply(function, arguments):
                return FUNCTIONS[function].reference(*map(self, arguments))
            case Convert(operand, target):
                return self(operand).to(target).to(expr.dtype)
            case Guard(condition, then, otherwise):
                test = self(condition)
                return torch.where(test, self.only(test)(then), self.only(~test)(otherwise))
            case Index(position, size, wrap_negative, failure):
                given, extent = self(position), self.size(size)
                wrapped = torch.where(given < 0, given + extent, given) if wrap_negative else given
                bad = self.active & ((wrapped < 0) | (wrapped >= extent))
                if bad.any():
                    raise_failure(failure, [int(given.expand_as(bad)[bad][0]), extent])
                return wrapped
            case Require(condition, operand, failure):
                if (self.active & ~self(condition)).any():
                    raise_failure(failure)
                return self(operand)
            case Reduce():
                return self._reduce(expr)
        raise TypeError(f"cannot evaluate {type(expr).__name__}")

    def _load(self, tensor: Tensor, indices: Sequence[Tensor]) -> Tensor:
        for index, extent in zip(indices, tensor.shape, strict=True):
            if (self.active & ((index < 0) | (index >= extent))).any():
                raise AssertionError("the program loads out of range")
        wide = tensor.to(dtypes.computed(tensor.dtype))
        if tensor.numel() == 0:
            return wide.new_zeros(())
        return wide[
            tuple(index.clamp(0, extent - 1) for index, extent in zip(indices, tensor.shape, strict=True))
        ]

    def _narrowed_to(self, variables: frozenset[Var]) -> Evaluator:
        """Without the other loops, along which nested reductions would only repeat their work."""
        active, kept = self.active, {self.axes[var].dim() for var in variables}
        for axis in set(range(1, active.dim() + 1)) - kept:
            active = active.any(-axis, keepdim=True)
        return replace(self, active=active)

    def _reduce(self, expr: Reduce) -> Tensor:
        inner = self._narrowed_to(expr.free).over([expr.var])
        position = inner(expr.var)
        inner = inner.only((position >= self(expr.start)) & (position < self(expr.stop)))
        inner = inner.only(inner(expr.where))
        nothing = torch.tensor(dtypes.identity(expr.combine, expr.dtype), dtype=expr.dtype)
        terms = torch.where(inner.active, inner(expr.body), nothing)
        terms = torch.cat([terms, nothing.expand(1, *terms.shape[1:])])
        combine: dict[str, Any] = {
            "add": torch.sum,
            "mul": torch.prod,
            "maximum": torch.amax,
            "minimum": torch.amin,
        }
        return combine[expr.combine](terms, 0).to(expr.dtype)
