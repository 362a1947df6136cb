"""The numbers that a program's sizes are proven to lie between, given the ranges of its inputs."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from latebind.lowering import ir, positions, sizes
from latebind.lowering.expr import Expr
from latebind.lowering.sizes import Size, Symbol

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


_ON_RANGES = {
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
        for op in ir.all_ops(program.body):
            if isinstance(op, ir.Define):
                self._choices[op.results[0]] = [op.value]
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
            low, high = zip(*(list(map(self._number, self._choices.get(leaf, ()))) or [UNKNOWN]), strict=True)
            self._known[leaf] = (
                max(min(low), -math.inf if leaf.lower is None else leaf.lower),
                min(max(high), math.inf if leaf.upper is None else self.of(leaf.upper)[1]),
            )
        return self._known[leaf]

    def _number(self, number: Expr) -> Range:
        if (size := positions.as_size(number)) is not None:
            return self.of(size)
        low, high = positions.bounds(number)
        return -math.inf if low is None else self.of(low)[0], math.inf if high is None else self.of(high)[1]
