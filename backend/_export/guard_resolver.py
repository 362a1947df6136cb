"""What export does with a guard on a size that PyTorch cannot decide, and with an assertion about one."""

from __future__ import annotations

import operator
import sys
import types
from collections.abc import Callable
from typing import Any

import sympy
import torch

from latebind._control_flow.merge import raising
from latebind._control_flow.merge.branching import assume
from latebind._control_flow.source.usage import can_convert
from latebind._export.inputs import Inputs
from latebind._torch_private.fake_tensors import formula
from latebind._torch_private.patches.shapes.abbreviations import is_unwieldy
from latebind._tracer.interruptions import (
    CONVERTED,
    NeedsConversion,
    Refusal,
    asking_frame,
    current_location,
    is_program_file,
)

# What lies between a line of the program and the listener.
_ON_THE_WAY = ("latebind._torch_private.patches.", "latebind._control_flow.runtime.")
_GUESSED_VALUE = 2
_MOST_GUESSES = 64  # for one function, which may be looping until the guard's value changes


class GuardResolver:
    def __init__(self, inputs: Inputs) -> None:
        self.inputs, self.fake_env, self.graphs = inputs, inputs.fake_env, inputs.graphs
        self.inside_pytorch = False
        self.requests: list[NeedsConversion] = []
        self.notices: dict[str, None] = {}
        self._answers: dict[tuple[types.CodeType, int], Any] = {}  # the last guess at each instruction

    def resolve(self, guard: Any) -> Any:
        is_condition = not isinstance(guard, sympy.Expr)
        if is_condition and (known := self.fake_env.decide(guard, self.graphs.region.facts)) is not None:
            return sympy.sympify(known)
        if (frame := asking_frame()) is not None and can_convert(frame):
            return self._guess(guard, frame)
        if (example := self._narrow(guard, is_condition)) is not None:
            return example
        if not self.inside_pytorch:  # where there are other ways to trace the call
            raise self.refusal(guard)
        return None

    def convert_caller(self) -> None:
        if (frame := asking_frame()) is not None and can_convert(frame):
            self.requests.append(NeedsConversion(frame))

    def _guess(self, guard: Any, frame: types.FrameType) -> Any:
        """This trace is lost, but going on with any value finds more functions to convert for the next."""
        self.requests.append(request := NeedsConversion(frame))
        values = {symbol: sympy.Integer(_GUESSED_VALUE) for symbol in guard.free_symbols}
        values |= {symbol: sympy.Integer(x.example) for symbol, x in self.inputs.symbols.items()}
        if sum(each.code is request.code for each in self.requests) > _MOST_GUESSES:
            raise request
        value = guard.xreplace(values)
        if isinstance(guard, sympy.Expr) or guard.free_symbols <= self.inputs.symbols.keys():
            return value
        # A loop may go on for as long as this test on data has one answer, so the answers alternate.
        place = frame.f_code, frame.f_lasti
        self._answers[place] = ~self._answers[place] if place in self._answers else value
        return self._answers[place]

    def _narrow(self, guard: Any, is_condition: bool) -> Any:
        """Its value for the example, where a hint such as Dim.AUTO leaves it to tracing to find the range."""
        symbols = [self.inputs.symbols.get(symbol) for symbol in guard.free_symbols]
        if not all(each and each.declared.may_narrow for each in symbols):
            return None
        example = guard.xreplace(
            {symbol: sympy.Integer(x.example) for symbol, x in self.inputs.symbols.items()}
        )
        claim = (guard if example else ~guard) if is_condition else sympy.Eq(guard, example)
        fixes = isinstance(claim, sympy.Eq) and len(symbols) == 1 and not claim.has(sympy.Function)
        if (fixes and not all(each and each.declared.may_fix for each in symbols)) or self._has_no_source():
            return None
        notice = f"the exported program needs {self._in_words(claim)} ({current_location()})"
        assume(claim, notice)
        # Finding that two sizes are equal is what a hint asks for, and the program's signature shows it.
        if not (isinstance(claim, sympy.Eq) and all(side.is_Symbol for side in claim.args)):
            self.notices[f"{notice}, and raises for other inputs"] = None
        return example

    def _has_no_source(self) -> bool:
        frame = asking_frame()
        if self.inside_pytorch or frame is None:
            return False
        return not frame.f_code.co_qualname.endswith(CONVERTED)

    def broadcast(self, first: Any, second: Any) -> None:
        """Hinted sizes that are equal in the example are one size, as they are to `torch.export`."""
        symbols = [self.inputs.symbols.get(size) for size in (first, second)]
        examples = {each.example if each and each.declared.may_narrow else None for each in symbols}
        if len(examples) == 1 and not examples & {None, 1} and self.graphs.region.parent is None:
            assume(sympy.Eq(first, second), f"{self._in_words(sympy.Eq(first, second))} must hold")

    def computed(self, integer: Any) -> Any:
        expr = formula(integer)
        return self.graphs.abbreviate(expr) if is_unwieldy(expr) and self.graphs.knows(expr) else integer

    def renamed(self, number: Any) -> Any:
        expr = formula(number)
        if not self.graphs.knows(expr):
            return number
        symbol = self.fake_env.shape_env.create_unbacked_symfloat()
        self.graphs.define_from(self.graphs.call(operator.mul, [number, 1.0], symbol))
        return symbol

    def dividing(self, divisor: Any) -> None:
        is_nonzero = sympy.Ne(formula(divisor), 0)
        if self.fake_env.decide(is_nonzero, self.graphs.region.facts) is True:
            return
        # sympy cancels `n // n` and the like, and the error with it.
        if isinstance(divisor, torch.SymInt) and _is_asked_by_program() and self.graphs.knows(is_nonzero):
            self.graphs.require(is_nonzero, f"ZeroDivisionError: division by zero ({current_location()})")
        else:
            raising.refuse_if_caught((ZeroDivisionError,))

    def _in_words(self, expr: Any) -> str:
        names = {symbol: sympy.Symbol(each.description) for symbol, each in self.inputs.symbols.items()}
        if isinstance(expr, sympy.core.relational.Relational):
            return f"{self._in_words(expr.lhs)} {expr.rel_op} {self._in_words(expr.rhs)}"
        return str(expr.xreplace(names))

    def refusal(self, guard: Any) -> Refusal:
        if self._has_no_source():
            problem = "cannot export a function that decides on data, because its source is not available."
            return Refusal(problem, "Define it in a file, or use torch.cond and torch.while_loop.")
        is_input = guard.free_symbols <= self.inputs.symbols.keys()
        need = f"`{self._in_words(guard)}`, a dynamic size" if is_input else "a number that depends on data"
        return Refusal(
            f"cannot export this line: Python needs the value of {need}.",
            "Branches, loops and sizes may depend on data. A tensor's rank, a dict's keys, a string and the "
            "number of a call's results may not.\nKeep the value in a tensor, give squeeze its dimension, "
            "or do this step after the exported call.",
        )

    def asserted(self, claim: Any, learn: Callable[[], bool]) -> bool:
        if not self.graphs.knows(claim) or self.fake_env.decide(claim) is not None:
            return learn()  # a shape function's word on the sizes that it has just made
        self.graphs.require(claim, f"the sizes must satisfy {self._in_words(claim)} ({current_location()})")
        holds = learn()
        for part in sympy.And.make_args(claim):
            if isinstance(part, sympy.Eq):
                self._identify(*sorted(part.args, key=_age))
        return holds

    def _identify(self, older: Any, newer: Any) -> None:
        """With one name for equal sizes, nothing has to ask about them again."""
        if not (newer.is_Symbol and newer.is_integer and older.is_integer and _age(older) < _age(newer)):
            return
        if older.free_symbols and (older.is_Symbol or newer not in self.inputs.symbols):
            self.fake_env.identify(newer, older)


def _is_asked_by_program() -> bool:
    """As against a shape computation of PyTorch's or of ours, whose divisor may be 0 for an empty tensor."""
    frame: Any = sys._getframe(2)
    while frame.f_globals.get("__name__", "").startswith(_ON_THE_WAY):
        frame = frame.f_back
    return is_program_file(frame.f_code.co_filename)


def _age(expr: Any) -> int:
    return max(
        (int(symbol.name.lstrip("zuf")) for symbol in expr.free_symbols if symbol.name[0] != "s"), default=-1
    )
