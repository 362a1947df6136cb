"""The bounds analysis: what a size or an integer expression is proven to lie between.

A bound is itself a size. It may be asked for in terms of any symbols, without those that the host does
not hold, or as a number, given the ranges of a program's inputs.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping

import sympy
import torch

from latebind.lowering.tensor_ir import intervals, ir, sizes
from latebind.lowering.tensor_ir.expr import (
    Affine,
    Apply,
    Const,
    Convert,
    Division,
    Expr,
    Guard,
    Index,
    Load,
    Reduce,
    Require,
    Var,
)
from latebind.lowering.tensor_ir.intervals import UNKNOWN, Interval
from latebind.lowering.tensor_ir.sizes import Size, Symbol
from latebind.lowering.tensor_ir.values import Value

# Sizes


def of_size(size: Size, of_symbol: Callable[[Symbol], Interval]) -> Interval:
    def of_leaf(leaf: Size) -> Interval:
        return intervals.point(leaf) if leaf.is_Integer else of_symbol(leaf)

    return sizes.fold(size, of_leaf, intervals.OPERATIONS)


def _declared(symbol: Symbol, of_symbol: Callable[[Symbol], Interval]) -> Interval:
    """What the symbol's definition proved."""
    low = None if symbol.lower is None else sizes.size(symbol.lower)
    return Interval(low, None if symbol.upper is None else of_size(symbol.upper, of_symbol).high)


def upper_bound(size: Size, unknown: Collection[Symbol]) -> Size | None:
    """A bound in which none of the `unknown` symbols occurs, if one is proven."""
    if size.free_symbols.isdisjoint(unknown):
        return size

    def of_symbol(symbol: Symbol) -> Interval:
        return _declared(symbol, of_symbol) if symbol in unknown else intervals.point(symbol)

    return of_size(size, of_symbol).high


def has_linear_bound(size: Size, unknown: Collection[Symbol]) -> bool:
    """Whether `upper_bound` exists and grows no faster than one unknown size: a product could be vast."""
    for term in sympy.Add.make_args(size):
        factors = [f for f in sympy.Mul.make_args(term) if not f.free_symbols.isdisjoint(unknown)]
        if len(factors) > 1 or any(factor.is_Pow for factor in factors):
            return False
    return upper_bound(size, unknown) is not None


# Expressions


def of(expr: Expr) -> Interval:
    """The least and greatest value of an integer expression, where they are known."""
    if "bounds" not in expr.__dict__:  # Nodes are immutable, so the result can stay with the node.
        expr.__dict__["bounds"] = _of_node(expr, of, intervals.point)
    return expr.__dict__["bounds"]


def _of_node(
    expr: Expr, of_child: Callable[[Expr], Interval], of_own_size: Callable[[Size], Interval]
) -> Interval:
    match expr:
        case Const(value):
            return intervals.point(int(value))
        case Var(_, size) | Index(_, size) | Division(_, size, True):
            return Interval(sizes.ZERO, of_own_size(size - 1).high)
        case Load(value) if value.limit is not None:
            return Interval(sizes.ZERO, of_own_size(value.limit - 1).high)
        case Division(position, divisor):
            high, least = of_child(position).high, of_own_size(divisor).low
            if high is None or least is None:
                return Interval(sizes.ZERO, None)
            if least.is_Integer:
                least = max(least, sizes.ONE)  # The divisor is positive wherever this is evaluated.
            return Interval(sizes.ZERO, sizes.floor_div(high, least))
        case Apply("minimum" | "maximum" as function, (first, second)):
            return intervals.OPERATIONS[function](of_child(first), of_child(second))
        case Affine(terms, constant):
            total = of_own_size(constant)
            for atom, scale in terms:
                total = intervals.add(total, intervals.multiply(of_child(atom), of_own_size(scale)))
            # Python's arithmetic on sizes is checked where it is done. That on elements wraps.
            return _unless_wrapped(total) if terms else total
    return UNKNOWN


def _unless_wrapped(exact: Interval) -> Interval:
    fits = all(end is not None and sizes.magnitude(end) < sizes.INT64_LIMIT for end in exact)
    return exact if fits else UNKNOWN


def is_nonnegative(position: Expr) -> bool:
    return of(position).is_nonnegative


def within(position: Expr, size: Size) -> bool:
    """Whether `0 <= position < size` is proven."""
    high = of(position).high
    return high is not None and is_nonnegative(position) and sizes.at_most(high + 1, size)


def magnitude(expr: Expr) -> int:
    """A bound on the absolute value of an int64 expression."""
    low, high = of(expr)
    if low is not None and high is not None:
        return min(max(sizes.magnitude(low), sizes.magnitude(high)), sizes.INT64_LIMIT)
    match expr:
        case Convert(operand) if operand.dtype in (torch.bool, torch.int32):
            return 1 if operand.dtype == torch.bool else 1 << 31
        case Apply("where", (_, first, second)):
            return max(magnitude(first), magnitude(second))
        case Apply("remainder", (_, divisor)):
            return magnitude(divisor)
        case Load(value) if value.largest is not None:
            return sizes.magnitude(value.largest)
    return sizes.INT64_LIMIT


# Programs


class ProgramBounds:
    """Bounds that are numbers, given those of the inputs. It follows a count through tensors and branches."""

    def __init__(self, program: ir.Program, inputs: Mapping[Symbol, Interval]) -> None:
        self._symbols = dict(inputs)
        self._expressions: dict[Expr, Interval] = {}
        # The integers that each symbol may be.
        self._choices: dict[Symbol, list[Expr]] = {}
        self._elements: dict[Value, Expr] = {}
        for op in ir.all_ops(program.body):
            if isinstance(op, ir.Define):
                self._choices[op.results[0]] = [op.value]
            elif isinstance(op, ir.Map):
                self._elements.update(zip(op.results, op.bodies, strict=True))
            elif isinstance(op, ir.If):
                for result, *choices in zip(op.results, op.then.yielded, op.otherwise.yielded, strict=True):
                    if isinstance(result, Symbol):
                        self._choices[result] = choices

    def of_size(self, size: Size) -> Interval:
        return of_size(size, self._of_symbol)

    def _of_symbol(self, symbol: Symbol) -> Interval:
        if symbol not in self._symbols:
            choices = [self._of(choice) for choice in self._choices.get(symbol, ())]
            computed = functools.reduce(intervals.union, choices) if choices else UNKNOWN
            self._symbols[symbol] = intervals.intersection(computed, _declared(symbol, self._of_symbol))
        return self._symbols[symbol]

    def _of(self, expr: Expr) -> Interval:
        if expr.dtype != torch.int64:
            return Interval(sizes.ZERO, sizes.ONE) if expr.dtype == torch.bool else UNKNOWN
        if expr not in self._expressions:
            # In the symbolic bounds terms may cancel, which they cannot once they are numbers.
            low, high = of(expr)
            symbolic = Interval(
                None if low is None else self.of_size(low).low,
                None if high is None else self.of_size(high).high,
            )
            self._expressions[expr] = intervals.intersection(self._followed(expr), symbolic)
        return self._expressions[expr]

    def _followed(self, expr: Expr) -> Interval:
        match expr:
            case Load(value) if value in self._elements:
                return self._of(self._elements[value])
            case Convert(operand) | Require(_, operand):
                return self._of(operand)
            case Guard(_, first, second):
                return intervals.union(self._of(first), self._of(second))
            case Reduce("add"):
                return _unless_wrapped(intervals.multiply(self._steps(expr), self._of(expr.body)))
        return _of_node(expr, self._of, self.of_size)

    def _steps(self, reduction: Reduce) -> Interval:
        stop = reduction.stop
        stops = stop.arguments if isinstance(stop, Apply) and stop.function == "minimum" else [stop]
        lengths = [self.of_size(reduction.var.extent), *(self._of(each - reduction.start) for each in stops)]
        most = functools.reduce(intervals.minimum, lengths).high
        return Interval(sizes.ZERO, None if most is None else max(most, sizes.ZERO))
