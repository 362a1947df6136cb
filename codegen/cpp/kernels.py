"""Prints a loop nest as a C++ function: shared among threads, and vectorised where that pays."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

import torch

from latebind.codegen.cpp import syntax
from latebind.codegen.cpp.prefetching import gathered_rows
from latebind.codegen.cpp.reductions import LoopPrinter, accumulator
from latebind.codegen.cpp.scopes import Scope
from latebind.codegen.cpp.vectorising import reductions_over, should_vectorise
from latebind.codegen.nests import Nest, Write
from latebind.lowering import dtypes, ir, placement, positions, sizes
from latebind.lowering.expr import Expr, Reduce, Var, loads, walk
from latebind.lowering.placement import Loop
from latebind.lowering.printer import INFIX, bracketed
from latebind.lowering.sizes import Symbol
from latebind.lowering.values import Value

# A scatter of rows at least this wide is worth every thread reading all of its indices.
_WIDE_ROW = 16
# With fewer rows than this, threads could get uneven shares of them.
_MANY_ROWS = 64

Span = tuple[str, str]


@dataclass
class Parameters:
    """Names a kernel's operands by position, so that equal kernels have equal text."""

    written: Collection[Value]
    pointers: dict[Value, str] = field(default_factory=dict)
    symbols: dict[Symbol, str] = field(default_factory=dict)
    selection: Value | None = None  # the filter result that it fills, or whose rows it loops over

    def pointer(self, value: Value) -> str:
        if value is self.selection:
            return "rows"
        prefix = "out" if value in self.written else "in"
        return self.pointers.setdefault(
            value, f"{prefix}{sum(n.startswith(prefix) for n in self.pointers.values())}"
        )

    def symbol(self, symbol: Symbol) -> str:
        return self.symbols.setdefault(symbol, f"n{len(self.symbols)}")

    def declarations(self) -> list[str]:
        const = {True: "", False: "const "}
        pointers = (
            f"{const[v in self.written]}{syntax.element_type(v.dtype)}* {n}" for v, n in self.pointers.items()
        )
        selection = ["Selection selection"] * (self.selection is not None)
        return ["lb_host* host", *selection, *pointers, *(f"i64 {name}" for name in self.symbols.values())]


def loops_over_rows(nest: Nest, rows: Value) -> bool:
    """Whether the nest reads a filter's rows only in step with its outermost loop."""
    if not nest.vars or nest.vars[0].extent != rows.numel or isinstance(nest.op, ir.Filter | ir.Scan):
        return False
    shadowed = any(isinstance(expr, Reduce) and expr.var is nest.vars[0] for expr in walk(nest.expressions))
    return not shadowed and all(
        load.indices[0] is nest.vars[0] for load in loads(nest.expressions) if load.value is rows
    )


def print_kernel(nest: Nest, selection: Value | None) -> tuple[Parameters, list[str]]:
    """The parameters and the body of the function. `selection` is a filter that it loops over."""
    is_filter = isinstance(nest.op, ir.Filter)
    parameters = Parameters(nest.op.tensors, selection=nest.op.result if is_filter else selection)
    return parameters, _KernelPrinter(parameters, nest).function_body()


class _KernelPrinter(LoopPrinter):
    def __init__(self, parameters: Parameters, nest: Nest) -> None:
        super().__init__(parameters, nest)
        self.over_kept_rows = parameters.selection is not None and not isinstance(nest.op, ir.Filter)
        self.vector_var = self._vector_var()

    def _vector_var(self) -> Var | None:
        nest = self.nest
        candidates = nest.vars[:-1] if isinstance(nest.op, ir.Scan) else nest.vars
        if not candidates or candidates[-1] in nest.ordered:
            return None
        var, writes = candidates[-1], [w for w in nest.writes if nest.depth_of(w) == len(nest.vars)]
        if any(positions.stride_along(w.address, var) != 1 for w in writes) and isinstance(nest.op, ir.Scan):
            return None
        roots = [expr for write in writes for expr in write.expressions]
        # A filter stores a vector's bits at once, but must merge a single bit into its word.
        marks = isinstance(nest.op, ir.Filter) and not reductions_over(var, roots)
        return var if marks or should_vectorise(var, roots, [write.address for write in writes]) else None

    def function_body(self) -> list[str]:
        nest, function, body = self.nest, Scope(), Scope()
        if not nest.vars:
            self.loops_from(0, body)
            return (
                ["constexpr int threads = 1, thread = 0;"] * bool(self.scratch)
                + self.allocations()
                + self.own_rows()
                + body.lines
            )
        launch = self.outer_loops(body)
        # A map with results in its outer loops has work to do even when an inner loop is empty.
        outer = nest.vars[: min(map(nest.depth_of, nest.writes))]
        empty = [f"{self.size(var.extent)} == 0" for var in outer[1:] if not sizes.at_most(1, var.extent)]
        if empty and not isinstance(nest.op, ir.Filter):  # A filter must still count.
            function.lines.append(f"if ({' || '.join(empty)}) return;")
        serial = nest.vars[0] in nest.ordered and not self.shares_rows()
        function.lines.append(
            f"const int threads = {1 if serial else f'threads_for(host, {self.size(nest.work())})'};"
        )
        function.lines += self.allocations()
        body.lines[:0] = self.own_rows()
        function.add_block(f"{launch}, [=](i64 begin, i64 end, int thread) LB_LAMBDA {{", body, "});")
        return function.lines

    def allocations(self) -> list[str]:
        lines = []
        for name, dtype, length in self.scratch:
            element = dtypes.NAMES[dtype]
            lines.append(
                f"const Scratch<{element}> {name}_memory(host, threads * padded({self.size(length)}));"
            )
            lines.append(f"{element}* const {name}_all = {name}_memory;")
        return lines

    def own_rows(self) -> list[str]:
        return [
            f"auto* {name} = {name}_all + thread * padded({self.size(n)});" for name, _, n in self.scratch
        ]

    # Sharing among threads

    def shares_rows(self) -> bool:
        """Whether each thread takes the updates of a scatter that fall in its own rows of the result."""
        if self.nest.row is None or self.groups:
            return False
        return sizes.estimate(sizes.product(var.extent for var in self.nest.vars[1:])) >= _WIDE_ROW

    def segment_offsets(self) -> Value | None:
        """The offsets of the segments that the outermost loop runs over, if it does."""
        first = self.nest.vars[0]
        starts = loads(expr.start for expr in walk(self.nest.expressions) if isinstance(expr, Reduce))
        return next(
            (s.value for s in starts if s.indices == (first,) and s.value.numel == first.extent + 1), None
        )

    def can_split_rows(self) -> bool:
        """Whether a thread may start or stop in the middle of the second loop."""
        nest = self.nest
        if len(nest.vars) < 2 or self.over_kept_rows or nest.ordered & set(nest.vars[:2]):
            return False
        has_own_work = placement.loops_over(nest.vars[:1]) in self.groups
        return not has_own_work and all(nest.depth_of(write) > 1 for write in nest.writes)

    def outer_loops(self, body: Scope) -> str:
        """Prints the loops for a thread's range [begin, end), and returns the call that hands ranges out."""
        nest, first = self.nest, self.nest.vars[0]
        count = self.size(first.extent)
        if nest.row is not None and self.shares_rows():
            with self.kept_blocks(body, ("0", count)) as (scope, span):
                self.owned_steps(nest.row[0], scope, span)
            # With no rows, every index is out of bounds, and one thread must run to say so.
            return f"parallel_shares(host, threads, {self.size(sizes.maximum(nest.row[1], 1))}"
        offsets = None if first in nest.ordered or self.over_kept_rows else self.segment_offsets()
        second = nest.vars[1] if self.can_split_rows() else None
        if isinstance(nest.op, ir.Filter):  # Its threads take whole blocks of bits, wherever rows end.
            offsets, second = None, nest.vars[1] if nest.vars[1:] else None
        elif second is not None and offsets is None:
            short_rows = len(nest.vars) == 2 and sizes.at_most(second.extent, 1024)
            second = None if short_rows or sizes.at_most(_MANY_ROWS, first.extent) else second
        width = "1" if second is None else self.size(second.extent)
        if second is None:
            with self.kept_blocks(body, ("begin", "end")) as (scope, span):
                self.loops_from(0, scope, span)
        else:
            self.reductions_of(body, nest.expressions)
            row, name = body.child(Loop.over(first)), self.fresh("i")
            row.values[first] = name
            opening = f"for_rows(begin, end, {width}, [&](i64 {name}, i64 first, i64 last) LB_LAMBDA {{"
            with body.block(opening, row, "});"):
                self.loops_from(1, row, ("first", "last"))
        if offsets is not None:
            return f"parallel_segments(host, threads, {self.names.pointer(offsets)}, {count}, {width}"
        if isinstance(nest.op, ir.Filter):
            return "selection.fill(host, threads"
        shared = nest.vars[: 1 if second is None else 2]
        align = "kLanes" if shared[-1] is self.vector_var else "1"
        return f"parallel_range(host, threads, {self.size(sizes.product(v.extent for v in shared))}, {align}"

    @contextlib.contextmanager
    def kept_blocks(self, scope: Scope, span: Span) -> Iterator[tuple[Scope, Span]]:
        if not self.over_kept_rows:
            yield scope, span
            return
        body = "[&](i64 first, i64 last, const i64* rows) LB_LAMBDA {"
        opening = f"selection.for_blocks({span[0]}, {span[1]}, {body}"
        with scope.block(opening, closing="});") as inner:
            yield inner, ("first", "last")

    def owned_steps(self, row: Expr, scope: Scope, span: Span) -> None:
        first, name = self.nest.vars[0], self.fresh("i")
        choosing, running = scope.child(Loop.over(first)), scope.child(Loop.over(first))
        choosing.values[first] = running.values[first] = name
        choosing.lines.append(f"return {self.value(row, choosing)};")
        running.lines += self.outer_prefetches(scope)
        self.loops_from(1, running)
        opening = f"for_owned({span[0]}, {span[1]}, begin, end, [&](i64 {name}) LB_LAMBDA {{"
        scope.add_block(opening, choosing, f"}}, [&](i64 {name}, i64 ahead) LB_LAMBDA {{")
        scope.lines += [*(f"  {line}" for line in running.lines), "});"]

    def outer_prefetches(self, scope: Scope) -> list[str]:
        return self.prefetches(gathered_rows(self.nest, self.placements), self.nest.vars[0], scope)

    # Loops and writes

    def loops_from(self, level: int, scope: Scope, span: Span | None = None) -> None:
        nest = self.nest
        self.reductions_of(scope, nest.expressions)
        self.writes([write for write in nest.writes if nest.depth_of(write) == level], scope)
        if level == len(nest.vars):
            return
        var = nest.vars[level]
        span = span or ("0", self.size(var.extent))
        if isinstance(nest.op, ir.Scan) and var is nest.vars[-1]:
            kind = accumulator(nest.op.combine, nest.writes[0].value.dtype, self.vector_var is not None)
            scope.lines.append(f"{kind} running;")
        with contextlib.ExitStack() as stack:
            if var is self.vector_var:
                scope, span = stack.enter_context(self.column_tiles(var, scope, span))
            inner = stack.enter_context(self.loop(Loop.over(var), scope, var is self.vector_var, span))
            if level == 0 and var is not self.vector_var and (prefetches := self.outer_prefetches(scope)):
                ahead = f"const i64 ahead = lesser({inner.values[var]} + kAhead, {span[1]} - 1);"
                inner.lines += [ahead, *prefetches]
            self.loops_from(level + 1, inner)

    def writes(self, writes: Sequence[Write], scope: Scope) -> None:
        for where, group in itertools.groupby(writes, key=lambda write: write.where):
            with self.branch(where, scope) as inner:
                for write in group:
                    self.write(write, inner)

    def write(self, write: Write, scope: Scope) -> None:
        op, is_vector = self.nest.op, scope.is_vector(write.address)
        if isinstance(op, ir.Filter):
            keep = self.shaped(write.value, scope, is_vector)
            keep = f"{scope.lanes} & ({keep})" if is_vector else keep
            method = "mark_unaligned" if is_vector and len(self.nest.vars) > 1 else "mark"
            scope.lines.append(f"selection.{method}({self.position(write.address, scope)}, {keep});")
            return
        text = self.shaped(write.value, scope, is_vector)
        if write.combine:
            combine = write.combine
            if write.value.dtype == torch.bool:
                combine = "maximum" if combine in ("add", "maximum") else "minimum"
            old = self.load(write.target, write.address, scope)
            text = (
                f"{old} {INFIX[combine]} {bracketed(text)}"
                if combine in INFIX
                else f"{combine}({old}, {text})"
            )
        if isinstance(op, ir.Scan):
            scope.lines.append(f"running.add({text});")
            text = f"convert<{dtypes.NAMES[dtypes.computed(write.target.dtype)]}>(running.total())"
        self.store(write.target, write.address, text, scope)
