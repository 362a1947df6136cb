"""Prints scalar expressions as C++, as scalars or as vectors, each in the outermost scope it can be."""

from __future__ import annotations

import contextlib
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Protocol

import torch

from latebind.codegen.cpp import syntax
from latebind.codegen.cpp.scopes import Row, Scope
from latebind.lowering import dtypes, positions
from latebind.lowering.expr import (
    TRUE,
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
    walk,
)
from latebind.lowering.placement import Branch, Loop, own_cost
from latebind.lowering.printer import INFIX, affine_text, bracketed
from latebind.lowering.sizes import Size, Symbol
from latebind.lowering.values import Value

# An expression that is used once and is no longer than this gets no variable.
_LONGEST_INLINE = 56


class Names(Protocol):
    def pointer(self, value: Value) -> str: ...

    def symbol(self, symbol: Symbol) -> str: ...


def _is_harmless(expr: Expr, scope: Scope, depth: int = 2) -> bool:
    """Whether it takes a step or two from what is known already, and so costs less than a branch."""
    if not expr.children or scope.lookup(expr) is not None:
        return True
    is_simple = depth > 0 and isinstance(expr, Apply) and own_cost(expr) == 1
    return is_simple and all(_is_harmless(child, scope, depth - 1) for child in expr.children)


class ExpressionPrinter:
    def __init__(self, names: Names, roots: Sequence[Expr] = ()) -> None:
        self.names = names
        self.uses = Counter([*roots, *(child for expr in walk(roots) for child in expr.children)])
        self._counters: defaultdict[str, Iterator[int]] = defaultdict(itertools.count)

    def fresh(self, prefix: str) -> str:
        return syntax.variable(f"{prefix}{next(self._counters[prefix])}")

    def size(self, size: Size) -> str:
        return syntax.size_text(size, self.names.symbol)

    def declare(self, scope: Scope, expr: Expr, text: str) -> str:
        name = scope.values[expr] = self.fresh("v")
        scope.lines.append(f"const {syntax.value_type(expr.dtype, scope.is_vector(expr))} {name} = {text};")
        return name

    def value(self, expr: Expr, scope: Scope) -> str:
        if isinstance(expr, Const):
            return syntax.literal(expr.value, expr.dtype)
        if (known := scope.lookup(expr)) is not None:
            return f"iota({known})" if expr is scope.vector else known
        home = scope.home_of(expr)
        text = self.compute(expr, home)
        if text.isidentifier():
            return home.values.setdefault(expr, text)
        is_brief = len(text) <= _LONGEST_INLINE and self.uses[expr] <= 1 and home is scope
        return (
            text
            if is_brief or (isinstance(expr, Affine) and not expr.terms)
            else self.declare(home, expr, text)
        )

    def tight(self, expr: Expr, scope: Scope) -> str:
        text = self.value(expr, scope)
        return f"({text})" if text.startswith("-") else bracketed(text)

    def vector(self, expr: Expr, scope: Scope) -> str:
        """`expr` as a vector, even if it is the same in every lane."""
        text = self.value(expr, scope)
        return text if scope.is_vector(expr) else f"{syntax.value_type(expr.dtype, True)}({text})"

    def shaped(self, expr: Expr, scope: Scope, as_vector: bool) -> str:
        return self.vector(expr, scope) if as_vector else self.value(expr, scope)

    def position(self, expr: Expr, scope: Scope) -> str:
        """An index or a bound, which needs no type and no variable. In a vector, it is the first lane's."""
        terms, constant = positions.split(expr)
        atoms = [
            scope.lookup(atom) or "" if atom is scope.vector else self.tight(atom, scope) for atom in terms
        ]
        return affine_text([*zip(atoms, map(self.size, terms.values()), strict=True)], self.size(constant))

    def row_address(self, row: Row, scope: Scope) -> str:
        index = scope.lookup(row.var)
        return f"{row.name} + {index}" if row.first == "0" else f"{row.name} + ({index} - {row.first})"

    def compute(self, expr: Expr, scope: Scope) -> str:
        is_vector = scope.is_vector(expr)
        match expr:
            case Affine(terms, constant):
                parts = [(self.tight(atom, scope), self.size(scale)) for atom, scale in terms]
                return affine_text(parts, self.size(constant))
            case Division(position, divisor, remainder):
                function = "modulo" if remainder else "quotient"
                return f"{function}({self.value(position, scope)}, {self.size(divisor)})"
            case Load(value, (address,)):
                return self.load(value, address, scope)
            case Apply():
                return self.apply(expr, scope)
            case Convert(operand, target):
                function = "narrow" if target in dtypes.NARROW else "convert"
                return f"{function}<{dtypes.NAMES[target]}>({self.value(operand, scope)})"
            case Guard():
                return self.guard(expr, scope)
            case Index(position, size, wraps, failure):
                arguments = [self.value(position, scope), self.size(size), *[scope.lanes] * is_vector]
                call = f"checked_index<Negative::{'kWraps' if wraps else 'kFails'}>({', '.join(arguments)},"
                return self.declare(scope, expr, f"{call}\n    {syntax.failure_arguments(failure, 2)})")
            case Require(condition, operand, failure):
                broken = f"!{self.tight(condition, scope)}"
                test = f"any({scope.lanes} & {broken})" if scope.is_vector(condition) else broken
                scope.lines.append(f"if ({test}) fail({syntax.failure_arguments(failure)});")
                return self.shaped(operand, scope, is_vector)
            case Reduce():
                return self.reduction(expr, scope)
        raise TypeError(f"cannot print {type(expr).__name__}")

    def reduction(self, expr: Reduce, scope: Scope) -> str:
        raise TypeError("only a kernel has loops")

    def access(self, value: Value, address: Expr, scope: Scope) -> tuple[str, str]:
        """How a vector reaches memory: "" (contiguous), "strided" or "indexed"; and the arguments."""
        pointer = self.names.pointer(value)
        stride = positions.stride_along(address, scope.vector) if scope.vector in address.free else 1
        if stride is None:
            return "indexed", f"{pointer}, {self.value(address, scope)}"
        first = f"{pointer} + {bracketed(self.position(address, scope), '+-')}".removesuffix(" + 0")
        return ("", first) if stride == 1 else ("strided", f"{first}, {self.size(stride)}")

    def load(self, value: Value, address: Expr, scope: Scope) -> str:
        if not scope.is_vector(address) and value.dtype == dtypes.computed(value.dtype) != torch.bool:
            return f"{self.names.pointer(value)}[{self.position(address, scope)}]"
        kind, arguments = self.access(value, address, scope)
        if not scope.is_vector(address):
            return f"load({arguments})"
        function = {"": "load", "strided": "load_strided", "indexed": "gather"}[kind]
        return f"{function}({arguments}, {scope.lanes})"

    def store(self, value: Value, address: Expr, text: str, scope: Scope) -> None:
        if not scope.is_vector(address) and value.dtype == dtypes.computed(value.dtype):
            scope.lines.append(f"{self.names.pointer(value)}[{self.position(address, scope)}] = {text};")
            return
        kind, arguments = self.access(value, address, scope)
        function = {"": "store", "strided": "store_strided", "indexed": "scatter"}[kind]
        lanes = f", {scope.lanes}" if scope.is_vector(address) else ""
        scope.lines.append(f"{function}({arguments}, {text}{lanes});")

    def apply(self, expr: Apply, scope: Scope) -> str:
        function, arguments, is_vector = expr.function, expr.arguments, scope.is_vector(expr)
        on_bools = arguments[0].dtype == torch.bool
        if function in INFIX:  # Not `&&` on bools, which would branch on data.
            text = f" {INFIX[function]} ".join(self.tight(argument, scope) for argument in arguments)
            return (
                f"bool({text})" if function in ("and", "or", "xor") and on_bools and not is_vector else text
            )
        if function in ("neg", "not"):
            return (
                f"{'-' if function == 'neg' else '!' if on_bools else '~'}{self.tight(arguments[0], scope)}"
            )
        texts = [self.shaped(argument, scope, is_vector) for argument in arguments[function == "where" :]]
        if function == "log" and is_vector and isinstance(scope.context[-1], Branch):
            # A dropped lane often holds 0, which would send the whole vector down the slow path.
            return f"log(select({scope.lanes}, {texts[0]}, 1))"
        if function == "where":
            return f"select({self.value(arguments[0], scope)}, {', '.join(texts)})"
        return f"{function}({', '.join(texts)})"

    @contextlib.contextmanager
    def branch(self, condition: Expr, scope: Scope, taken: bool = True) -> Iterator[Scope]:
        """A block that runs where the condition is `taken`: in those lanes, if it varies between them."""
        if condition is TRUE:
            yield scope
            return
        test = self.tight(condition, scope) if taken else f"!{self.tight(condition, scope)}"
        if scope.is_vector(condition):
            lanes = self.fresh("lanes")
            opening = f"if (const Mask {lanes} = {scope.lanes} & {test}; any({lanes})) {{"
        else:
            lanes, opening = "", f"if ({test}) {{"
        with scope.block(opening, scope.child(Branch(condition, taken), lanes=lanes)) as inner:
            yield inner

    def guard(self, expr: Guard, scope: Scope) -> str:
        is_vector, name = scope.is_vector(expr), self.fresh("v")
        if scope.lookup(expr.condition) is None:
            self.declare(scope, expr.condition, self.value(expr.condition, scope))
        sides = [(expr.otherwise, False), (expr.then, True)]
        sides.sort(key=lambda side: not _is_harmless(side[0], scope))
        is_safe = _is_harmless(sides[0][0], scope)
        initial = self.shaped(sides.pop(0)[0], scope, is_vector) if is_safe else "{}"
        scope.lines.append(f"{syntax.value_type(expr.dtype, is_vector)} {name} = {initial};")
        for side, taken in sides:
            with self.branch(expr.condition, scope, taken) as inner:
                text = self.shaped(side, inner, is_vector)
                if scope.is_vector(expr.condition):
                    text = f"select({inner.lanes}, {text}, {name})"
                inner.lines.append(f"{name} = {text};")
        return name

    @contextlib.contextmanager
    def loop(
        self, loop: Loop, scope: Scope, as_vector: bool, span: tuple[str, str] | None = None
    ) -> Iterator[Scope]:
        start, stop = span or (self.position(loop.start, scope), self.position(loop.stop, scope))
        name = self.fresh("i")
        if as_vector:
            inner = scope.child(loop, loop.var, self.fresh("lanes"))
            opening = f"for_lanes({start}, {stop}, [&](i64 {name}, auto {inner.lanes}) LB_LAMBDA {{"
        else:
            inner, opening = scope.child(loop), f"for (i64 {name} = {start}; {name} < {stop}; ++{name}) {{"
        inner.values[loop.var] = name
        with scope.block(opening, inner, "});" if as_vector else "}"):
            yield inner
