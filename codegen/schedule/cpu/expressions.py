"""Schedules scalar expressions, as scalars or as vectors, each in the outermost scope it can be."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeAlias

import torch

from latebind.codegen.loops import statements, terms
from latebind.codegen.loops.terms import (
    Buffer,
    Call,
    Cast,
    Intrinsic,
    Linear,
    Literal,
    Local,
    Operation,
    Term,
)
from latebind.codegen.schedule.scope import Scope, count_uses
from latebind.lowering.analysis.placement import Branch, Frame, Loop, own_cost
from latebind.lowering.tensor_ir import positions
from latebind.lowering.tensor_ir.expr import (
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
    Var,
)
from latebind.lowering.tensor_ir.printer import INFIX
from latebind.lowering.tensor_ir.sizes import Size
from latebind.lowering.tensor_ir.values import Value


@dataclass(frozen=True)
class Vector:
    """The variable that steps a vector at a time, if one does, and the lanes that are active."""

    var: Var | None = None
    mask: Term = terms.ALL_LANES


CpuScope: TypeAlias = Scope[Vector]
Span: TypeAlias = tuple[Term, Term]


class Operands(Protocol):
    def buffer(self, value: Value) -> Buffer: ...

    def size(self, size: Size) -> Term: ...


def varies(expr: Expr, scope: CpuScope) -> bool:
    """Whether it differs between the lanes."""
    return scope.lanes.var in expr.free


def inside(scope: CpuScope, frame: Frame | None = None) -> CpuScope:
    """A scope for a nested block, with the same lanes."""
    is_shadowed = isinstance(frame, Loop) and frame.var is scope.lanes.var
    return Scope(
        Vector(None, scope.lanes.mask) if is_shadowed else scope.lanes, scope, (frame,) if frame else ()
    )


def _is_harmless(expr: Expr, scope: CpuScope, depth: int = 2) -> bool:
    """Whether it takes a step or two from what is known already, and so costs less than a branch."""
    if not expr.children or scope.lookup(expr) is not None:
        return True
    is_simple = depth > 0 and isinstance(expr, Apply) and own_cost(expr) == 1
    return is_simple and all(_is_harmless(child, scope, depth - 1) for child in expr.children)


def _outermost_guards(roots: Sequence[Expr]) -> list[Guard]:
    seen: dict[Expr, None] = {}
    pending = list(reversed(roots))
    while pending:
        if (expr := pending.pop()) not in seen:
            seen[expr] = None
            pending += reversed(expr.children) if isinstance(expr, Apply | Convert) else ()
    return [expr for expr in seen if isinstance(expr, Guard)]


class ExpressionScheduler:
    def __init__(self, operands: Operands, roots: Sequence[Expr] = ()) -> None:
        self.buffer, self.size = operands.buffer, operands.size
        self.uses = count_uses(roots)

    def value(self, expr: Expr, scope: CpuScope) -> Term:
        if isinstance(expr, Const):
            return Literal(expr.value, expr.dtype)
        if isinstance(expr, Affine) and not expr.terms:
            return self.size(expr.constant)
        known = scope.lookup(expr)
        if known is not None and not known.may_inline:
            return Intrinsic(Operation.IOTA, [known], is_vector=True) if expr is scope.lanes.var else known
        home = scope.home_of(expr)
        may_inline = self.uses[expr] <= 1 and home is scope
        home.values[expr] = home.let("v", known or self.compute(expr, home), may_inline)
        return home.values[expr]

    def vector(self, expr: Expr, scope: CpuScope) -> Term:
        """`expr` as a vector, even if it is the same in every lane."""
        term = self.value(expr, scope)
        return term if varies(expr, scope) else Intrinsic(Operation.BROADCAST, [term], term.dtype, True)

    def shaped(self, expr: Expr, scope: CpuScope, as_vector: bool) -> Term:
        return self.vector(expr, scope) if as_vector else self.value(expr, scope)

    def position(self, expr: Expr, scope: CpuScope) -> Term:
        """An index or a bound. In a vector, it is the first lane's."""
        scales, constant = positions.split(expr)
        if not scales:
            return self.size(constant)
        atoms = [self.index(a, scope) if a is scope.lanes.var else self.value(a, scope) for a in scales]
        return Linear([*zip(atoms, map(self.size, scales.values()), strict=True)], self.size(constant))

    def index(self, var: Expr, scope: CpuScope) -> Local:
        """The counter of the loop over `var`."""
        counter = scope.lookup(var)
        assert counter is not None
        return counter

    def compute(self, expr: Expr, scope: CpuScope) -> Term:
        match expr:
            case Affine(parts, constant):
                scaled = [(self.value(atom, scope), self.size(scale)) for atom, scale in parts]
                return Linear(scaled, self.size(constant))
            case Division(position, divisor, remainder):
                operands = [self.value(position, scope), self.size(divisor)]
                return Call("modulo" if remainder else "quotient", operands, torch.int64)
            case Load(value, (address,)):
                return self.read(value, address, scope)
            case Apply():
                return self.apply(expr, scope)
            case Convert(operand, target):
                return Cast(self.value(operand, scope), target)
            case Guard():
                return self.guards([expr], scope)[0]
            case Index(position, size, wraps, failure):
                checked = Local("v", torch.int64, varies(expr, scope))
                given, limit = self.value(position, scope), self.size(size)
                mask = scope.lanes.mask if checked.is_vector else None
                scope.body.append(statements.CheckIndex(checked, given, limit, wraps, failure, mask))
                return checked
            case Require(condition, operand, failure):
                broken: Term = terms.predicate("not", self.value(condition, scope))
                if broken.is_vector:
                    lanes = terms.predicate("and", scope.lanes.mask, broken)
                    broken = Intrinsic(Operation.ANY, [lanes], torch.bool)
                scope.body.append(statements.Fail(broken, failure))
                return self.shaped(operand, scope, varies(expr, scope))
            case Reduce():
                return self.reduction(expr, scope)
        raise TypeError(f"cannot schedule {type(expr).__name__}")

    def reduction(self, expr: Reduce, scope: CpuScope) -> Term:
        raise TypeError("only a kernel has loops")

    def read(self, value: Value, address: Expr, scope: CpuScope) -> terms.Read:
        """Decides how the lanes reach memory: side by side, with a stride, or each at its own position."""
        buffer, var = self.buffer(value), scope.lanes.var
        if var is None or var not in address.free:
            return terms.Read(buffer, self.position(address, scope))
        stride = positions.stride_along(address, var)
        if stride is None:
            return terms.Read(buffer, self.value(address, scope), scope.lanes.mask)
        first = self.position(address, scope)
        return terms.Read(buffer, first, scope.lanes.mask, None if stride == 1 else self.size(stride))

    def store(self, value: Value, address: Expr, term: Term, scope: CpuScope) -> None:
        place = self.read(value, address, scope)
        scope.body.append(statements.Store(place.buffer, place.position, term, place.mask, place.stride))

    def apply(self, expr: Apply, scope: CpuScope) -> Term:
        function, is_vector = expr.function, varies(expr, scope)
        if function in INFIX:  # An operator takes a scalar beside a vector.
            return Call(function, [self.value(argument, scope) for argument in expr.arguments], expr.dtype)
        if function == "where":
            then, otherwise = (self.shaped(side, scope, is_vector) for side in expr.arguments[1:])
            return terms.select(self.value(expr.arguments[0], scope), then, otherwise)
        arguments = [self.shaped(argument, scope, is_vector) for argument in expr.arguments]
        if function == "log" and is_vector and isinstance(scope.context[-1], Branch):
            # A dropped lane often holds 0, which would send the whole vector down the slow path.
            arguments = [terms.select(scope.lanes.mask, arguments[0], Literal(1.0, expr.dtype))]
        return Call(function, arguments, expr.dtype)

    @contextlib.contextmanager
    def branch(self, condition: Expr, scope: CpuScope, taken: bool = True) -> Iterator[CpuScope]:
        """A block that runs where the condition is `taken`: in those lanes, if it varies between them.

        Like a loop, it is added when it ends, so whatever is hoisted out of it comes first.
        """
        if condition is TRUE:
            yield scope
            return
        test = self.value(condition, scope)
        test = test if taken else terms.predicate("not", test)
        inner = inside(scope, Branch(condition, taken))
        if not test.is_vector:
            yield inner
            scope.body.append(statements.If(test, inner.body))
            return
        mask = Local("lanes", torch.bool, is_vector=True)
        inner.lanes = Vector(scope.lanes.var, mask)
        yield inner
        active = terms.predicate("and", scope.lanes.mask, test)
        scope.body.append(statements.IfAnyLane(mask, active, inner.body))

    def guards(self, group: Sequence[Guard], scope: CpuScope) -> list[Local]:
        """The values of guards that have one condition, and so share their branches."""
        condition = group[0].condition
        scope.values[condition] = scope.let("v", self.value(condition, scope))
        results = [Local("v", guard.dtype, varies(guard, scope)) for guard in group]
        branches: dict[bool, list[tuple[Local, Expr]]] = {False: [], True: []}
        for guard, result in zip(group, results, strict=True):
            sides = [(guard.otherwise, False), (guard.then, True)]
            sides.sort(key=lambda side: not _is_harmless(side[0], scope))
            is_safe = _is_harmless(sides[0][0], scope)
            initial = self.shaped(sides.pop(0)[0], scope, result.is_vector) if is_safe else None
            scope.body.append(statements.Variable(result, initial))
            for side, taken in sides:
                branches[taken].append((result, side))
        for taken in filter(branches.get, branches):
            with self.branch(condition, scope, taken) as inner:
                for result, side in branches[taken]:
                    term = self.shaped(side, inner, result.is_vector)
                    if varies(condition, scope):
                        term = terms.select(inner.lanes.mask, term, result)
                    inner.body.append(statements.Assign(result, term))
        return results

    def share_branches(self, roots: Sequence[Expr], scope: CpuScope) -> None:
        """Schedules alike guards together, so that what their sides have in common is done once."""
        groups: dict[Expr, list[Guard]] = defaultdict(list)
        for guard in _outermost_guards(roots):
            if scope.home_of(guard) is scope and scope.lookup(guard) is None:
                groups[guard.condition].append(guard)
        for group in groups.values():
            if len(group) > 1:
                scope.values.update(zip(group, self.guards(group, scope), strict=True))

    @contextlib.contextmanager
    def loop(
        self, loop: Loop, scope: CpuScope, as_vector: bool, span: Span | None = None
    ) -> Iterator[CpuScope]:
        start, stop = span or (self.position(loop.start, scope), self.position(loop.stop, scope))
        inner = inside(scope, loop)
        index = inner.values[loop.var] = Local("i")
        if not as_vector:
            yield inner
            scope.body.append(statements.SerialLoop(inner.body, index, start, stop))
            return
        mask = Local("lanes", torch.bool, is_vector=True)
        inner.lanes = Vector(loop.var, mask)
        yield inner
        scope.body.append(statements.VectorLoop(inner.body, index, mask, start, stop))
