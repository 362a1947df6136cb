"""Schedules scalar expressions over a tile, each in the outermost scope it can be.

An integer has two forms. Its value is exact. Its position is the same number in the type `INDEX`,
which may wrap on the way but is right wherever the result is an address or a loop's bound.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence

import torch

from latebind.codegen.loops import host, statements, terms
from latebind.codegen.loops.terms import (
    INDEX,
    Buffer,
    Call,
    Cast,
    Extent,
    Intrinsic,
    Linear,
    Literal,
    Local,
    Operation,
    Read,
    Term,
)
from latebind.codegen.schedule.gpu.parameters import Parameters
from latebind.codegen.schedule.gpu.scopes import GpuScope, Tile, branch_scope, enclosing
from latebind.codegen.schedule.scope import Scope, count_uses, symbols_of
from latebind.lowering.analysis.placement import Branch
from latebind.lowering.tensor_ir import bounds, positions, sizes
from latebind.lowering.tensor_ir.expr import (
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
)
from latebind.lowering.tensor_ir.printer import INFIX
from latebind.lowering.tensor_ir.sizes import Size, Symbol
from latebind.lowering.tensor_ir.values import Value, storage_of


class ExpressionScheduler:
    def __init__(self, parameters: Parameters, roots: Sequence[Expr]) -> None:
        self.parameters, self.root = parameters, Scope(Tile())
        self.uses = count_uses(roots)
        # The sizes that this kernel has computed itself.
        self.symbols: dict[Symbol, Local] = {}
        self._invariants: dict[Hashable, Local] = {}

    def invariant(self, name: str, key: Hashable, compute: Callable[[], Term]) -> Local:
        """A local that is defined once, outside every loop."""
        if (name, key) not in self._invariants:
            self._invariants[name, key] = self.root.let(name, compute())
        return self._invariants[name, key]

    # Sizes

    def symbol(self, symbol: Symbol) -> Local:
        if symbol in self.symbols:
            return self.symbols[symbol]
        if (slot := self.parameters.host.slots.get(symbol)) is not None:
            return self.invariant("count", slot, lambda: Read(self.parameters.board(), self.slot(slot)))
        return self.parameters.number(symbol, "n", Extent(symbol))

    def slot(self, slot: int) -> Local:
        """A position on the board. It is a parameter, so that repeated layers share their kernels."""
        return self.parameters.number(slot, "slot", terms.integer(slot), torch.int32)

    def size(self, size: Size) -> Term:
        held = {symbol: self.symbol(symbol) for symbol in symbols_of(size)}
        return held.get(size) or Extent(size, held)

    def typed_size(self, size: Size) -> Term:
        return Literal(int(size), torch.int64) if size.is_Integer else self.size(size)

    def narrow_size(self, size: Size) -> Term:
        """A size as a position."""
        if size.is_Integer and abs(size) < 1 << 31:
            return Extent(size)
        return self.invariant("size", size, lambda: Cast(self.typed_size(size), INDEX))

    # Masks

    def mask(self, scope: GpuScope) -> Local:
        """The lanes that are running."""
        return self._conjunction(scope) or self.invariant("always", (), lambda: Literal(True, torch.bool))

    def _conjunction(self, scope: GpuScope) -> Local | None:
        outer = self._conjunction(scope.parent) if scope.parent else None
        parts: tuple[Term, ...] = (outer, *scope.lanes.conditions) if outer else (*scope.lanes.conditions,)
        masks = scope.lanes.masks
        if parts and parts not in masks:
            factors = (masks[parts[:-1]], parts[-1]) if parts[:-1] in masks else parts
            masks[parts] = scope.let("mask", terms.predicate("and", *factors) if factors[1:] else factors[0])
        return masks.get(parts)

    def branch(self, condition: Expr, scope: GpuScope, taken: bool = True) -> GpuScope:
        if condition is TRUE:
            return scope
        test = self.named(condition, scope)
        return branch_scope(scope, Branch(condition, taken), test if taken else terms.predicate("not", test))

    def require(self, holds: Term, failure: Failure, shown: Sequence[Term], scope: GpuScope) -> None:
        """Reports the lanes in which a condition does not hold, and stops them."""
        failing = scope.let(
            "failing", terms.predicate("and", self.mask(scope), terms.predicate("not", holds))
        )
        self.parameters.may_report(failure)
        scope.body.append(statements.Fail(failing, failure, list(shown)))
        enclosing(scope)[-1].lanes.conditions.append(terms.predicate("not", failing))

    # Positions

    def position(self, expr: Expr, scope: GpuScope) -> Term:
        if (size := positions.as_size(expr)) is not None:
            return self.narrow_size(size)
        if isinstance(expr, Var):
            return next(s.lanes.positions[expr] for s in scope.outwards() if expr in s.lanes.positions)
        home = scope.home_of(expr)
        for known in enclosing(home):
            if expr in known.lanes.positions:
                return known.lanes.positions[expr]
        term: Term
        if isinstance(expr, Affine):
            scaled = [(self.position(atom, home), self.narrow_size(scale)) for atom, scale in expr.terms]
            term = Linear(scaled, self.narrow_size(expr.constant))
            if self.uses[expr] <= 1 and home is scope:
                return term
        elif isinstance(expr, Division) and (high := bounds.of(expr.position).high) is not None:
            self.parameters.reaches += [high, expr.divisor]
            divisor = self.narrow_size(sizes.maximum(expr.divisor, 1))
            function = "modulo" if expr.remainder else "quotient"
            term = Call(function, [self.position(expr.position, home), divisor], INDEX)
        else:
            term = Cast(self.named(expr, home), INDEX)
        home.lanes.positions[expr] = home.let("p", term)
        return home.lanes.positions[expr]

    def place(self, value: Value, address: Expr, scope: GpuScope) -> tuple[Buffer, Term]:
        """Where an element lies, counted from the start of its block of memory."""
        last = sum((extent - 1) * step for extent, step in zip(value.shape, value.strides or (), strict=True))
        self.parameters.reaches.append(sizes.size(last + value.offset + 1))
        position = self.position(positions.affine([(address, 1)], value.offset), scope)
        return self.parameters.buffer(value), position

    # Values

    def value(self, expr: Expr, scope: GpuScope) -> Term:
        if isinstance(expr, Const):
            return Literal(expr.value, expr.dtype)
        home = scope.home_of(expr)
        known = next((s.values[expr] for s in enclosing(home) if expr in s.values), None)
        may_inline = self.uses[expr] <= 1 and home is scope and not isinstance(expr, Load)
        home.values[expr] = home.let("v", known or self.compute(expr, home), may_inline)
        return home.values[expr]

    def named(self, expr: Expr, scope: GpuScope) -> Local:
        """`expr` in a local that is never written inline."""
        return scope.home_of(expr).let("v", self.value(expr, scope))

    def beside_tile(self, expr: Expr, scope: GpuScope) -> Term:
        """A constant here can take its type from the other operand."""
        if isinstance(expr, Const):
            return Literal(expr.value, expr.dtype, is_weak=True)
        return self.value(expr, scope)

    def pair(self, pair: Sequence[Expr], scope: GpuScope) -> list[Term]:
        """Two operands of one dtype, of which one at most is a weak literal."""
        schedule = self.value if all(isinstance(expr, Const) for expr in pair) else self.beside_tile
        return [schedule(expr, scope) for expr in pair]

    def passed(self, expr: Expr, reader: Expr, scope: GpuScope) -> Term:
        """A constant as a parameter, so that the tests for each expert's number are one kernel."""
        if isinstance(expr, Const):
            return self.parameters.number(reader, "given", terms.integer(int(expr.value)))
        return self.value(expr, scope)

    def compute(self, expr: Expr, scope: GpuScope) -> Term:
        match expr:
            case Affine((), constant):
                return self.size(constant)
            case Affine(parts, constant):
                scaled = [(self.value(atom, scope), self.size(scale)) for atom, scale in parts]
                return Linear(scaled, self.size(constant))
            case Division(position, divisor, remainder) if bounds.of(position).high is None:
                by = self.size(sizes.maximum(divisor, 1))
                function = "modulo" if remainder else "quotient"
                return Call(function, [self.value(position, scope), by], torch.int64)
            case Var() | Division():
                return Cast(self.position(expr, scope), torch.int64)
            case Load(value) if self.parameters.host.is_number(value):
                return self.host_number(expr)
            case Load(value, (address,)):
                return Read(*self.place(value, address, scope), self.mask(scope))
            case Apply():
                return self.apply(expr, scope)
            case Convert(operand, target):
                return Cast(self.value(operand, scope), target)
            case Guard(condition, then, otherwise):
                test = self.named(condition, scope)
                first = self.value(then, self.branch(condition, scope))
                second = self.beside_tile(otherwise, self.branch(condition, scope, False))
                return terms.select(test, first, second)
            case Index():
                return self.checked_index(expr, scope)
            case Require(condition, operand, failure):
                self.require(self.value(condition, scope), failure, (), scope)
                return self.value(operand, scope)
            case Reduce():
                return self.reduction(expr, scope)
        raise TypeError(f"cannot schedule {type(expr).__name__}")

    def reduction(self, expr: Reduce, scope: GpuScope) -> Term:
        raise TypeError("only a kernel has loops")

    def host_number(self, load: Load) -> Term:
        """Every number reaches a kernel as an int64, and so a float as its bits."""
        storage = storage_of(load.value)
        held = host.HeldBy(storage, load.dtype)
        if not load.dtype.is_floating_point:
            return Cast(self.parameters.number(storage, "given", Cast(held, torch.int64)), load.dtype)
        bits = self.parameters.number(storage, "given", Intrinsic(Operation.BITCAST, [held], torch.int64))
        exact = Intrinsic(Operation.BITCAST, [bits], torch.float64)
        return exact if load.dtype == torch.float64 else Cast(exact, load.dtype)

    def checked_index(self, expr: Index, scope: GpuScope) -> Local:
        given, size = self.value(expr.position, scope), self.typed_size(expr.size)
        mask = self.mask(scope)
        checked = Local("v", torch.int64, given.is_vector or mask.is_vector)
        is_valid = Local("valid", torch.bool, checked.is_vector)
        self.parameters.may_report(expr.failure)
        scope.body.append(
            statements.CheckIndex(checked, given, size, expr.wrap_negative, expr.failure, mask, is_valid)
        )
        enclosing(scope)[-1].lanes.conditions.append(is_valid)
        return checked

    def apply(self, expr: Apply, scope: GpuScope) -> Term:
        function, arguments = expr.function, expr.arguments
        if function == "where":
            return terms.select(self.value(arguments[0], scope), *self.pair(arguments[1:], scope))
        if function == "isnan":
            operand = self.named(arguments[0], scope)
            return terms.predicate("ne", operand, operand)
        if function == "eq" and self.parameters.host.is_side_by_side and arguments[0].dtype == torch.int64:
            return Call(function, [self.passed(each, expr, scope) for each in arguments], expr.dtype)
        # An exact division of floats is a function, which takes no weak literal.
        is_operator = function in INFIX and not (function == "div" and expr.dtype == torch.float32)
        if is_operator or function in ("minimum", "maximum"):
            return Call(function, self.pair(arguments, scope), expr.dtype)
        return Call(function, [self.value(argument, scope) for argument in arguments], expr.dtype)
