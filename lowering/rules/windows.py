"""The elements that one result reads along the last dimensions, for pooling and resampling."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from latebind.lowering.frontend.builder import Builder, Indices
from latebind.lowering.frontend.tensor_operations import converted
from latebind.lowering.tensor_ir import dtypes, scalar, sizes
from latebind.lowering.tensor_ir.expr import TRUE, Expr
from latebind.lowering.tensor_ir.sizes import Size
from latebind.lowering.tensor_ir.values import Value

# Up to this many taps are written out, so that no loop sits inside the vectorised one.
_MOST_UNROLLED = 16


@dataclass(frozen=True)
class Window:
    """Along one dimension, result `i` reads `position(i, k)` for each tap `k` where `exists(i, k)`."""

    results: Size
    taps: Size
    position: Callable[[Expr, Expr], Expr]
    exists: Callable[[Expr, Expr], Expr]


@dataclass(frozen=True)
class Windows:
    """One window for each of the last dimensions."""

    each: Sequence[Window]

    def shape(self, x: Value) -> tuple[Size, ...]:
        return (*x.shape[: -len(self.each)], *(window.results for window in self.each))

    def source(self, result: Indices, taps: Indices) -> Indices:
        along = zip(self.each, result[-len(taps) :], taps, strict=True)
        return (*result[: -len(taps)], *(window.position(i, k) for window, i, k in along))

    def exists(self, result: Indices, taps: Indices) -> Expr:
        along = zip(self.each, result[-len(taps) :], taps, strict=True)
        return functools.reduce(operator.and_, (window.exists(i, k) for window, i, k in along), TRUE)

    def reduce(self, combine: str, result: Indices, term: Callable[[Indices, Indices], Expr]) -> Expr:
        """Combines `term(source indices, taps)` over the taps of one result."""
        counts = [window.taps for window in self.each]
        if all(count.is_Integer and count > 0 for count in counts) and math.prod(counts) <= _MOST_UNROLLED:

            def guarded(taps: Indices) -> Expr:
                value = term(self.source(result, taps), taps)
                return scalar.guard(self.exists(result, taps), value, dtypes.identity(combine, value.dtype))

            every = itertools.product(*(map(scalar.lift, range(count)) for count in counts))
            return functools.reduce(functools.partial(scalar.apply, combine), map(guarded, every))

        def nested(taps: Indices) -> Expr:
            if len(taps) == len(self.each):
                return term(self.source(result, taps), taps)
            window, i = self.each[len(taps)], result[len(taps) - len(self.each)]
            return scalar.reduce(
                combine, window.taps, lambda k: nested((*taps, k)), only=lambda k: window.exists(i, k)
            )

        return nested(())

    def spread(
        self, b: Builder, grad: Value, shape: Sequence[Size], share: Callable[[Indices, Indices], Expr]
    ) -> Value:
        """The gradient of a sum over taps: adds `share(result indices, taps)` where each tap read."""
        summed = b.scatter(
            b.full(shape, dtypes.computed(grad.dtype), 0),
            [*grad.shape, *(sizes.size(window.taps) for window in self.each)],
            lambda i: (self.source(i[: grad.rank], i[grad.rank :]), share(i[: grad.rank], i[grad.rank :])),
            "add",
            only=lambda i: self.exists(i[: grad.rank], i[grad.rank :]),
        )
        return converted(b, summed, grad.dtype)
