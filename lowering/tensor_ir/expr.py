"""Scalar expressions: what an operation computes for one element.

Nodes are immutable and interned, so equal expressions are one object. Build them with the
functions of `scalar`, which simplify as they go.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TypeGuard

import torch

from latebind.lowering.errors import Location
from latebind.lowering.tensor_ir import dtypes
from latebind.lowering.tensor_ir.dtypes import Number
from latebind.lowering.tensor_ir.nodes import Expr as Expr
from latebind.lowering.tensor_ir.nodes import ExprLike as ExprLike
from latebind.lowering.tensor_ir.nodes import Var as Var
from latebind.lowering.tensor_ir.sizes import Size, Symbol
from latebind.lowering.tensor_ir.values import Value


@dataclass(frozen=True, eq=False, repr=False)
class Const(Expr):
    value: Number
    type: torch.dtype

    @property
    def dtype(self) -> torch.dtype:
        return self.type


@dataclass(frozen=True, eq=False, repr=False)
class Affine(Expr):
    """`constant + sum(atom * coefficient)` in int64. With no terms, it is a size."""

    terms: tuple[tuple[Expr, Size], ...]
    constant: Size

    @property
    def children(self) -> tuple[Expr, ...]:
        return tuple(atom for atom, _ in self.terms)

    @property
    def own_sizes(self) -> tuple[Size, ...]:
        return (*(coefficient for _, coefficient in self.terms), self.constant)


@dataclass(frozen=True, eq=False, repr=False)
class Division(Expr):
    """The quotient or remainder of a position, which is never negative, by a positive size."""

    position: Expr
    divisor: Size
    remainder: bool

    @property
    def children(self) -> tuple[Expr, ...]:
        return (self.position,)

    @property
    def own_sizes(self) -> tuple[Size, ...]:
        return (self.divisor,)


@dataclass(frozen=True, eq=False, repr=False)
class Load(Expr):
    """An element, at indices that are in range. It has the computed dtype of its tensor."""

    value: Value
    indices: tuple[Expr, ...]

    @property
    def dtype(self) -> torch.dtype:
        return dtypes.computed(self.value.dtype)

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.indices


@dataclass(frozen=True, eq=False, repr=False)
class Apply(Expr):
    """A pointwise function from `functions.FUNCTIONS`, which never fails."""

    function: str
    arguments: tuple[Expr, ...]
    type: torch.dtype

    @property
    def dtype(self) -> torch.dtype:
        return self.type

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.arguments


@dataclass(frozen=True, eq=False, repr=False)
class Convert(Expr):
    """A change of computed dtype or, for a narrow `target`, the rounding of storing and loading."""

    operand: Expr
    target: torch.dtype

    @property
    def dtype(self) -> torch.dtype:
        return dtypes.computed(self.target)

    @property
    def children(self) -> tuple[Expr, ...]:
        return (self.operand,)


@dataclass(frozen=True, eq=False, repr=False)
class Guard(Expr):
    """A choice that evaluates only the side taken: the other neither loads nor fails."""

    condition: Expr
    then: Expr
    otherwise: Expr

    @cached_property
    def dtype(self) -> torch.dtype:
        return self.then.dtype

    @property
    def children(self) -> tuple[Expr, ...]:
        return (self.condition, self.then, self.otherwise)


@dataclass(frozen=True)
class Failure:
    """A run-time error. Each `{}` in the message shows an integer."""

    error: type[Exception]
    message: str
    location: Location | None


@dataclass(frozen=True, eq=False, repr=False)
class Index(Expr):
    """A position from data, checked against `size`. The failure shows the position and the size."""

    position: Expr
    size: Size
    wrap_negative: bool
    failure: Failure

    @property
    def children(self) -> tuple[Expr, ...]:
        return (self.position,)

    @property
    def own_sizes(self) -> tuple[Size, ...]:
        return (self.size,)


@dataclass(frozen=True, eq=False, repr=False)
class Require(Expr):
    """`operand`, or a failure where the condition is false."""

    condition: Expr
    operand: Expr
    failure: Failure

    @cached_property
    def dtype(self) -> torch.dtype:
        return self.operand.dtype

    @property
    def children(self) -> tuple[Expr, ...]:
        return (self.condition, self.operand)


@dataclass(frozen=True, eq=False, repr=False)
class Reduce(Expr):
    """Combines `body` over the values of `var` in [start, stop) that satisfy `where`."""

    combine: str  # add, mul, maximum or minimum
    var: Var
    start: Expr
    stop: Expr
    where: Expr
    body: Expr

    @cached_property
    def dtype(self) -> torch.dtype:
        return self.body.dtype

    @property
    def children(self) -> tuple[Expr, ...]:
        return (self.start, self.stop, self.where, self.body)

    @property
    def own_sizes(self) -> tuple[Size, ...]:
        return (self.var.extent,)

    @cached_property
    def free(self) -> frozenset[Var]:
        return self.start.free | self.stop.free | ((self.where.free | self.body.free) - {self.var})


TRUE, FALSE = Const(True, torch.bool), Const(False, torch.bool)
ORIGIN = Const(0, torch.int64)


def walk(roots: Iterable[Expr]) -> Iterator[Expr]:
    """Each distinct node under `roots` once, children before parents."""
    seen: set[Expr] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        expr, expanded = stack.pop()
        if expanded:
            yield expr
        elif expr not in seen:
            seen.add(expr)
            stack.append((expr, True))
            stack.extend((child, False) for child in reversed(expr.children))


def loads(roots: Iterable[Expr]) -> list[Load]:
    return [expr for expr in walk(roots) if isinstance(expr, Load)]


def is_plain_load(element: Expr) -> TypeGuard[Load]:
    """Whether `element` only moves data, at positions that depend on no data."""
    if not isinstance(element, Load) or element.value.dtype not in dtypes.NAMES:
        return False
    allowed = Const | Var | Affine | Division
    return all(isinstance(part, allowed) for part in walk(element.indices))


def can_fail(root: Expr) -> bool:
    return any(isinstance(expr, Index | Require) for expr in walk([root]))


def symbols(roots: Iterable[Expr]) -> set[Symbol]:
    return {symbol for expr in walk(roots) for size in expr.own_sizes for symbol in size.free_symbols}


def indices_of(shape: Iterable[Size]) -> tuple[Expr, ...]:
    """The indices of the general element of a shape: one variable for each dimension that is not 1."""
    indices: list[Expr] = []
    for extent in shape:
        level = sum(isinstance(index, Var) for index in indices)
        indices.append(ORIGIN if extent == 1 else Var(level, extent))
    return tuple(indices)


def vars_of(shape: Iterable[Size]) -> tuple[Var, ...]:
    return tuple(index for index in indices_of(shape) if isinstance(index, Var))
