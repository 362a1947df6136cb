"""Prints scalar expressions as Triton, each in the outermost scope it can be.

An integer has two forms. Its value is exact. Its position is the same number in the type `INDEX`,
which may wrap on the way but is right wherever the result is an address or a loop's bound.
"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import torch

from latebind.codegen.triton import syntax
from latebind.codegen.triton.parameters import Parameters
from latebind.codegen.triton.scopes import Scope
from latebind.lowering import positions, sizes
from latebind.lowering.expr import (
    TRUE,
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
    walk,
)
from latebind.lowering.placement import Branch
from latebind.lowering.printer import INFIX, affine_text, bracketed
from latebind.lowering.sizes import Size, Symbol
from latebind.lowering.values import Value

# An expression that is used once and is no longer than this gets no variable.
_LONGEST_INLINE = 40
_OURS = "minimum maximum copysign signbit shift_left shift_right floor_div trunc_div remainder"
# Other functions are libdevice's, under their own names.
_FUNCTIONS = {
    **{name: name for name in _OURS.split()},
    **{name: f"tl.{name}" for name in ("abs", "floor", "ceil")},
    "round": "libdevice.rint",
    "sqrt": "libdevice.sqrt_rn",
}
_ON_INTEGERS = {"fmod": "fmod", "pow": "integer_pow"}


class ExpressionPrinter:
    def __init__(self, parameters: Parameters, roots: Sequence[Expr]) -> None:
        self.parameters, self.root = parameters, Scope()
        self.uses = Counter([*roots, *(child for expr in walk(roots) for child in expr.children)])
        self.symbols: dict[Symbol, str] = {}
        self._invariants: dict[str, str] = {}
        self._counters: defaultdict[str, Iterator[int]] = defaultdict(itertools.count)

    def fresh(self, prefix: str) -> str:
        return f"{prefix}{next(self._counters[prefix])}"

    def declare(self, scope: Scope, prefix: str, text: str) -> str:
        if text.isidentifier():
            return text
        name = self.fresh(prefix)
        scope.lines.append(f"{name} = {text}")
        return name

    def invariant(self, prefix: str, text: str) -> str:
        if text not in self._invariants:
            self._invariants[text] = self.declare(self.root, prefix, text)
        return self._invariants[text]

    # Sizes

    def symbol(self, symbol: Symbol) -> str:
        if symbol in self.symbols:
            return self.symbols[symbol]
        if symbol in self.parameters.host.slots:
            return self.invariant("count", f"tl.load({self.slot(self.parameters.host.slots[symbol])})")
        return self.parameters.number(symbol.name, "n")

    def slot(self, slot: int) -> str:
        return f"{self.parameters.board()} + {self.parameters.number(str(slot), 'slot')}"

    def size(self, size: Size) -> str:
        return sizes.to_text(size, self.symbol, ("size_div", "tl.minimum", "tl.maximum"))

    def typed_size(self, size: Size) -> str:
        return syntax.constant(int(size), torch.int64) if size.is_Integer else self.size(size)

    def narrow_size(self, size: Size) -> str:
        if size.is_Integer and abs(size) < 1 << 31:
            return str(size)
        return self.invariant("size", f"{_operand(self.typed_size(size))}.to(INDEX)")

    # Masks

    def mask(self, scope: Scope) -> str:
        """The lanes that are running."""
        return self._conjunction(scope) or self.invariant("always", syntax.constant(True, torch.bool))

    def _conjunction(self, scope: Scope) -> str:
        outer = self._conjunction(scope.parent) if scope.parent else ""
        parts = tuple(filter(None, (outer, *scope.conditions)))
        if parts and parts not in scope.masks:
            known = scope.masks.get(parts[:-1])
            terms = (known, parts[-1]) if known else parts
            text = " & ".join(map(bracketed, terms)) if len(terms) > 1 else terms[0]
            scope.masks[parts] = self.declare(scope, "mask", text)
        return scope.masks.get(parts, "")

    def branch(self, condition: Expr, scope: Scope, taken: bool = True) -> Scope:
        if condition is TRUE:
            return scope
        test = self.named(condition, scope)
        return scope.branch(Branch(condition, taken), test if taken else f"~{test}")

    def require(self, holds: str, failure: Failure, shown: Sequence[str], scope: Scope) -> None:
        """Reports the lanes in which a condition does not hold, and stops them."""
        failing = self.declare(scope, "failing", f"{self.mask(scope)} & ~{bracketed(holds)}")
        board = self.parameters.board()
        report = f"report({board}, {self.parameters.stamp(failure)}, {failing})"
        if shown:
            first = self.declare(scope, "first", report)
            scope.lines += [f"store({board} + {2 + n}, {text}, {first})" for n, text in enumerate(shown)]
        else:
            scope.lines.append(report)
        scope.enclosing[-1].conditions.append(f"~{failing}")

    # Positions

    def position(self, expr: Expr, scope: Scope) -> str:
        if (size := positions.as_size(expr)) is not None:
            return self.narrow_size(size)
        if isinstance(expr, Var):
            return scope.variable(expr)
        home = scope.home_of(expr.free)
        for known in home.enclosing:
            if expr in known.positions:
                return known.positions[expr]
        if isinstance(expr, Affine):
            terms = [(self.position(atom, home), self.narrow_size(scale)) for atom, scale in expr.terms]
            text = affine_text(terms, self.narrow_size(expr.constant))
            if self.uses[expr] <= 1 and home is scope:
                return text
        elif isinstance(expr, Division) and (high := positions.bounds(expr.position)[1]) is not None:
            self.parameters.reaches += [high, expr.divisor]
            divisor = self.narrow_size(sizes.maximum(expr.divisor, 1))
            text = (
                f"{bracketed(self.position(expr.position, home))} {'%' if expr.remainder else '//'} {divisor}"
            )
        else:
            text = f"{self.named(expr, home)}.to(INDEX)"
        home.positions[expr] = self.declare(home, "p", text)
        return home.positions[expr]

    def pointer(self, value: Value, address: Expr, scope: Scope) -> str:
        last = sum(
            ((extent - 1) * stride for extent, stride in zip(value.shape, value.strides or (), strict=True))
        )
        self.parameters.reaches.append(sizes.size(last + value.offset + 1))
        position = self.position(positions.affine([(address, 1)], value.offset), scope)
        return f"{self.parameters.pointer(value)} + {bracketed(position, '+-')}".removesuffix(" + 0")

    # Values

    def value(self, expr: Expr, scope: Scope) -> str:
        if isinstance(expr, Const):
            return syntax.constant(expr.value, expr.dtype)
        home = scope.home_of(expr.free)
        for known in home.enclosing:
            if expr in known.values:
                return known.values[expr]
        text = self.compute(expr, home)
        is_brief = len(text) <= _LONGEST_INLINE and self.uses[expr] <= 1 and home is scope
        if is_brief and not isinstance(expr, Load):
            return text
        home.values[expr] = self.declare(home, "v", text)
        return home.values[expr]

    def named(self, expr: Expr, scope: Scope) -> str:
        home = scope.home_of(expr.free)
        home.values[expr] = self.declare(home, "v", self.value(expr, scope))
        return home.values[expr]

    def beside_tile(self, expr: Expr, scope: Scope) -> str:
        return (
            syntax.bare_constant(expr.value, expr.dtype)
            if isinstance(expr, Const)
            else self.value(expr, scope)
        )

    def pair(self, pair: Sequence[Expr], scope: Scope) -> list[str]:
        """Two operands of one dtype, of which one at most is a plain literal."""
        text = self.value if all(isinstance(expr, Const) for expr in pair) else self.beside_tile
        return [text(expr, scope) for expr in pair]

    def compute(self, expr: Expr, scope: Scope) -> str:
        match expr:
            case Affine(terms, constant):
                parts = [(_operand(self.value(atom, scope)), self.size(scale)) for atom, scale in terms]
                return affine_text(parts, self.size(constant))
            case Division(position, divisor, remainder) if positions.bounds(position)[1] is None:
                by = _operand(self.size(sizes.maximum(divisor, 1)))
                return f"{_operand(self.value(position, scope))} {'%' if remainder else '//'} {by}"
            case Var() | Division():
                return f"{self.position(expr, scope)}.to(tl.int64)"
            case Load(value) if self.parameters.host.is_number(value):
                return self.host_number(expr)
            case Load(value, (address,)):
                return f"load({self.pointer(value, address, scope)}, {self.mask(scope)})"
            case Apply():
                return self.apply(expr, scope)
            case Convert(operand, target):
                return converted(self.value(operand, scope), target, expr.dtype)
            case Guard(condition, then, otherwise):
                test = self.named(condition, scope)
                first = self.value(then, self.branch(condition, scope))
                second = self.beside_tile(otherwise, self.branch(condition, scope, False))
                return f"tl.where({test}, {first}, {second})"
            case Index():
                return self.checked_index(expr, scope)
            case Require(condition, operand, failure):
                self.require(self.value(condition, scope), failure, (), scope)
                return self.value(operand, scope)
            case Reduce():
                return self.reduction(expr, scope)
        raise TypeError(f"cannot print {type(expr).__name__}")

    def reduction(self, expr: Reduce, scope: Scope) -> str:
        raise NotImplementedError

    def host_number(self, load: Load) -> str:
        assert load.value.storage is not None
        held = f"numbers.held_by({self.parameters.host.memory(load.value.storage)})"
        if not load.dtype.is_floating_point:
            return converted(self.parameters.number(f"int({held})", "given"), load.dtype, load.dtype)
        exact = f"{self.parameters.number(f'numbers.to_bits({held})', 'given')}.to(tl.float64, bitcast=True)"
        return exact if load.dtype == torch.float64 else converted(exact, load.dtype, load.dtype)

    def checked_index(self, expr: Index, scope: Scope) -> str:
        given, size = self.value(expr.position, scope), self.typed_size(expr.size)
        name, is_valid = self.fresh("v"), self.fresh("valid")
        reporting = [self.mask(scope), self.parameters.board(), self.parameters.stamp(expr.failure)]
        arguments = [given, size, str(expr.wrap_negative), *reporting]
        scope.lines += syntax.wrapped(f"{name}, {is_valid} = checked_index(", arguments)
        scope.enclosing[-1].conditions.append(is_valid)
        return name

    def apply(self, expr: Apply, scope: Scope) -> str:
        function, arguments = expr.function, expr.arguments
        dtype = arguments[-1].dtype
        if function == "div" and dtype == torch.float32:  # Triton's `/` is approximate.
            return f"tl.div_rn({', '.join(self.value(argument, scope) for argument in arguments)})"
        if function in INFIX:
            return f" {INFIX[function]} ".join(map(_operand, self.pair(arguments, scope)))
        if function == "where":
            return (
                f"tl.where({self.value(arguments[0], scope)}, {', '.join(self.pair(arguments[1:], scope))})"
            )
        if function in ("minimum", "maximum"):
            return f"{function}({', '.join(self.pair(arguments, scope))})"
        if function == "isnan":
            return " != ".join([self.named(arguments[0], scope)] * 2)
        texts = [self.value(argument, scope) for argument in arguments]
        if function == "neg":  # Older Tritons subtract from 0, which loses the sign of a zero.
            return f"{_operand(texts[0])} * {-1.0 if dtype.is_floating_point else -1}"
        if function == "not":
            return f"~{_operand(texts[0])}"
        if function == "sigmoid":
            denominator = f"1 + libdevice.exp(-{_operand(texts[0])})"
            return f"1 / ({denominator})"
        if not dtype.is_floating_point and function in _ON_INTEGERS:
            return f"{_ON_INTEGERS[function]}({', '.join(texts)})"
        return f"{_FUNCTIONS.get(function, f'libdevice.{function}')}({', '.join(texts)})"


def _operand(text: str) -> str:
    return f"({text})" if text.startswith(("-", "~")) else bracketed(text)


def converted(text: str, target: torch.dtype, computed: torch.dtype) -> str:
    """`text` as it is after being stored as `target` and loaded as `computed`."""
    if target == torch.bool:
        return f"{_operand(text)} != 0"
    if target == torch.bfloat16:
        return f"round_to_bfloat16({text})"
    steps = dict.fromkeys((target, computed))
    return _operand(text) + "".join(f".to({syntax.triton_type(dtype)})" for dtype in steps)
