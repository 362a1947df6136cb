"""The numbers that a program's sizes are proven to lie between, given the ranges of its inputs."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from latebind.lowering import ir, positions, sizes
from latebind.lowering.expr import Affine, Apply, Convert, Expr, Guard, Load, Reduce, Require
from latebind.lowering.sizes import Size, Symbol
from latebind.lowering.values import Value

# Both ends are included. An end that is not known is infinite, and the others are exact integers.
Range = tuple[float, float]
UNKNOWN: Range = (-math.inf, math.inf)


def _product(a: Range, b: Range) -> Range:
    corners = [x * y if x and y else 0 for x in a for y in b]
    return min(corners), max(corners)


def _quotient(a: Range, b: Range) -> Range:
    """A zero divisor gives 0."""

    def divided(x: float, y: float) -> float:
        return x if abs(x) == math.inf else x // y

    if b[0] == b[1] > 0:
        return divided(a[0], b[0]), divided(a[1], b[0])
    if b[0] >= 0:
        return min(a[0], 0), max(divided(a[1], max(b[0], 1)), 0)
    return UNKNOWN


def _either(choices: Sequence[Range]) -> Range:
    return min(low for low, _ in choices), max(high for _, high in choices)


def _unless_wrapped(exact: Range) -> Range:
    return exact if exact[0] >= -(2**63) and exact[1] < 2**63 else UNKNOWN


_ON_RANGES: dict[str, Callable[[Range, Range], Range]] = {
    "add": lambda a, b: (a[0] + b[0], a[1] + b[1]),
    "mul": _product,
    "floor_div": _quotient,
    "minimum": lambda a, b: (min(a[0], b[0]), min(a[1], b[1])),
    "maximum": lambda a, b: (max(a[0], b[0]), max(a[1], b[1])),
}


class Bounds:
    def __init__(self, program: ir.Program, inputs: Mapping[Symbol, Range]) -> None:
        self._known = dict(inputs)
        # The integers that each symbol may be.
        self._choices: dict[Symbol, list[Any]] = {}
        self._elements: dict[Value, Expr] = {}
        self._numbers: dict[Expr, Range] = {}
        for op in ir.all_ops(program.body):
            if isinstance(op, ir.Define):
                self._choices[op.results[0]] = [op.value]
            elif isinstance(op, ir.Map):
                self._elements.update(zip(op.results, op.bodies, strict=True))
            elif isinstance(op, ir.If):
                for result, *choices in zip(op.results, op.then.yielded, op.otherwise.yielded, strict=True):
                    if isinstance(result, Symbol):
                        self._choices[result] = choices

    def of(self, size: Size) -> Range:
        return sizes.fold(size, self._leaf, _ON_RANGES)

    def _leaf(self, leaf: Size) -> Range:
        if leaf.is_Integer:
            return int(leaf), int(leaf)
        if leaf not in self._known:
            low, high = _either(list(map(self._number, self._choices.get(leaf, ()))) or [UNKNOWN])
            self._known[leaf] = (
                max(low, -math.inf if leaf.lower is None else leaf.lower),
                min(high, math.inf if leaf.upper is None else self.of(leaf.upper)[1]),
            )
        return self._known[leaf]

    def _number(self, number: Expr) -> Range:
        if number.dtype != torch.int64:
            return (0, 1) if number.dtype == torch.bool else UNKNOWN
        if (size := positions.as_size(number)) is not None:
            return self.of(size)
        if number not in self._numbers:
            low, high = self._computed(number)
            least, most = positions.bounds(number)
            self._numbers[number] = (
                low if least is None else max(low, self.of(least)[0]),
                high if most is None else min(high, self.of(most)[1]),
            )
        return self._numbers[number]

    def _computed(self, number: Expr) -> Range:
        """Follows counts such as `mask.sum()` through the tensors that hold them."""
        match number:
            case Load(value) if value in self._elements:
                return self._number(self._elements[value])
            case Convert(operand) | Require(_, operand):
                return self._number(operand)
            case Guard(_, first, second):
                return _either([self._number(first), self._number(second)])
            case Apply("minimum" | "maximum" as function, (first, second)):
                return _ON_RANGES[function](self._number(first), self._number(second))
            case Affine(terms, constant):
                parts = [
                    self.of(constant),
                    *(_product(self._number(x), self.of(scale)) for x, scale in terms),
                ]
                return _unless_wrapped(functools.reduce(_ON_RANGES["add"], parts))
            case Reduce("add", var, start, stop, _, body):
                stops = stop.arguments if isinstance(stop, Apply) and stop.function == "minimum" else [stop]
                steps = min(self.of(var.extent)[1], *(self._number(each - start)[1] for each in stops))
                return _unless_wrapped(_product((0, max(steps, 0)), self._number(body)))
        return UNKNOWN
