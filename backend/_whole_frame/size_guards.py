"""Guards on the sizes of a frame's inputs, as Dynamo would."""

from __future__ import annotations

from typing import Any

import sympy

from latebind._control_flow.source.usage import can_convert
from latebind._export.guard_resolver import GuardResolver
from latebind._export.inputs import Inputs
from latebind._tracer.interruptions import asking_frame


class GuardingResolver(GuardResolver):
    """What depends only on the inputs' sizes may get this call's answer. Later calls are checked for it.

    With `prefers_regions` that is a last resort, since a branch or a loop needs no second compilation.
    """

    def __init__(self, inputs: Inputs, prefers_regions: bool) -> None:
        super().__init__(inputs)
        self.guards: list[Any] = []
        self._prefers_regions = prefers_regions

    def resolve(self, guard: Any) -> Any:
        if not self._is_about_inputs(guard):
            return super().resolve(guard)
        frame = asking_frame() if self._prefers_regions else None
        if frame is not None and can_convert(frame) and guard not in self.guards:
            return super().resolve(guard)
        value = self._example(guard)
        self._add(sympy.Eq(guard, value) if isinstance(guard, sympy.Expr) else guard if value else ~guard)
        return value

    def guard_on(self, claim: Any) -> bool:
        holds = self._is_about_inputs(claim) and self._example(claim) is sympy.true
        if holds:
            self._add(claim)
        return holds

    def asserted(self, claim: Any, learn: Any) -> bool:
        return self.guard_on(claim) or super().asserted(claim, learn)

    def broadcast(self, first: Any, second: Any) -> None:
        self.guard_on(sympy.Eq(first, second))

    def _is_about_inputs(self, expr: Any) -> bool:
        return bool(expr.free_symbols) and expr.free_symbols <= self.inputs.symbols.keys()

    def _example(self, expr: Any) -> Any:
        return expr.xreplace({symbol: sympy.Integer(x.example) for symbol, x in self.inputs.symbols.items()})

    def _add(self, guard: Any) -> None:
        for part in sympy.And.make_args(guard):
            if part in self.guards:
                continue
            self.guards.append(part)
            if not isinstance(part, sympy.Eq):
                continue
            symbols = sorted(part.free_symbols, key=list(self.inputs.symbols).index)
            if (
                len(symbols) == 1
                and (part.lhs - part.rhs).is_polynomial()
                and sympy.degree(part.lhs - part.rhs) == 1
            ):
                self.fake_env.identify(symbols[0], self._example(symbols[0]))
            elif part.lhs.is_Symbol and part.rhs.is_Symbol:
                self.fake_env.identify(symbols[1], symbols[0])
