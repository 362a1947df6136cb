"""Fuses a map into the kernels that read it, by substituting its body for their loads."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from latebind.lowering.analysis import placement
from latebind.lowering.analysis.placement import Branch, Context, Loop
from latebind.lowering.tensor_ir import ir, positions, scalar, sizes
from latebind.lowering.tensor_ir.expr import (
    Expr,
    Index,
    Load,
    Reduce,
    Require,
    Var,
    can_fail,
    indices_of,
    is_plain_load,
    loads,
    vars_of,
    walk,
)
from latebind.lowering.tensor_ir.values import Value

# Up to this cost, computing an element again is no slower than storing and loading it.
_CHEAP = 8
# These keep compile time, register pressure and recursion in hand.
MOST_NODES, _DEEPEST = 400, 90

Use = tuple[Load, Context]


def inline_maps(program: ir.Program) -> None:
    for block in list(ir.all_blocks(program.body)):
        inliner = _Inliner(block)
        inliner.duplicate_cheap(others_settled=False)
        inliner.inline_read_once()
        inliner.duplicate_cheap(others_settled=True)


def inline(value: Value, body: Expr, reader: ir.Op) -> None:
    def expanded(expr: Expr) -> Expr:
        is_use = isinstance(expr, Load) and expr.value is value
        return scalar.element(body, value.shape, expr.children) if is_use else expr

    reader.replace_operands(scalar.rewriter(expanded))


def uses_of(value: Value, reader: ir.Kernel) -> list[Use]:
    """Each place where `reader` evaluates a load of `value`, less those that an outer one serves."""
    found = []
    for expr, contexts in placement.place_kernel(reader).items():
        if isinstance(expr, Load) and expr.value is value:
            for context in contexts:
                if not any(_is_inside(context, other) for other in contexts):
                    found.append((expr, context))
    return found


def _is_inside(inner: Context, outer: Context) -> bool:
    return len(inner) > len(outer) and inner[: len(outer)] == outer


def repeats_no_work(value: Value, uses: Sequence[Use]) -> bool:
    """Whether these uses evaluate no more elements of `value` than it has."""
    if len(uses) > 1:
        # Slices that do not overlap, such as the two halves of a gated unit, share nothing.
        total = sum(placement.trip_count(context) for _, context in uses)
        if not sizes.at_most(total, value.numel):
            return False
    for load, context in uses:
        if not load.free.issuperset(placement.independent_loops(context)):
            return False
        is_slice = all(
            len(i.free) <= 1 and all(isinstance(a, Var) for a in positions.split(i)[0]) for i in load.indices
        )
        if not (is_slice or sizes.at_most(placement.trip_count(context), value.numel)):
            return False
    return True


def _keeps_failures(value: Value, body: Expr, uses: Sequence[Use]) -> bool:
    """Whether inlining still evaluates every check in `body`, as eager would before any slice or mask."""
    checks = [expr for expr in walk([body]) if isinstance(expr, Index | Require)]
    checked = frozenset().union(*(check.free for check in checks))

    def covers(load: Load, context: Context) -> bool:
        pairs = [
            (var, at) for var, at in zip(indices_of(value.shape), load.indices, strict=True) if var in checked
        ]
        free = frozenset().union(*(at.free for _, at in pairs))
        if any(isinstance(frame, Branch) for frame in placement.home(free, context)):
            return False
        if not all(frame.is_whole for frame in context if isinstance(frame, Loop) and frame.var in free):
            return False
        reached, needed = (sizes.product(v.extent for v in group) for group in (free, checked))
        return reached == needed and not loads([at for _, at in pairs])

    return not checks or any(covers(*use) for use in uses)


class _Inliner:
    def __init__(self, block: ir.Block) -> None:
        self.block = block
        self.readers: dict[Value, dict[ir.Op, None]] = defaultdict(dict)
        for op in block.ops:
            for value in ir.tensors_read(op):
                self.readers[value][op] = None

    def candidates(self) -> list[ir.Map]:
        return [op for op in self.block.ops if isinstance(op, ir.Map) and len(op.results) == 1]

    def kernel_readers(self, op: ir.Map) -> list[ir.Kernel] | None:
        """The readers of a map, if all of them are kernels here that could compute it themselves."""
        value, kernels = op.result, []
        for reader in self.readers[value]:
            if not isinstance(reader, ir.Kernel) or value in reader.operands:
                return None
            too_deep = op.bodies[0].depth + max(expr.depth for expr in reader.expressions) > _DEEPEST
            if too_deep or reader.result.device != value.device:
                return None
            kernels.append(reader)
        return kernels if value.strides is None else None

    def is_routines_view(self, op: ir.Op) -> bool:
        """Whether it only rearranges a tensor for a routine, and so costs nothing if that is stored."""
        is_view = isinstance(op, ir.Map) and len(op.results) == 1 and is_plain_load(op.bodies[0])
        return is_view and any(
            isinstance(reader, ir.Call) or self.is_routines_view(reader) for reader in self.readers[op.result]
        )

    def fuse(self, op: ir.Map, readers: Sequence[ir.Kernel]) -> None:
        for source in ir.own_tensors_read(op):
            del self.readers[source][op]
        for reader in readers:
            before = ir.own_tensors_read(reader)
            inline(op.result, op.bodies[0], reader)
            for source in before:
                del self.readers[source][reader]
            for source in ir.own_tensors_read(reader):
                self.readers[source][reader] = None
        self.block.ops.remove(op)

    def duplicate_cheap(self, others_settled: bool) -> None:
        """Until the others are settled, a map that reads one waits, or that one would get two readers."""
        unsettled: set[Value] = set()
        for op in self.candidates():
            value, body = op.result, op.bodies[0]
            readers, sources = self.kernel_readers(op), loads([body])
            streams = sum(len(load.free) == len(vars_of(value.shape)) > 0 for load in sources)
            cheap = placement.cost([body]) <= _CHEAP and streams <= (1 if others_settled else 2)
            if readers is None or (not is_plain_load(body) and sum(map(self.is_routines_view, readers)) > 1):
                continue
            if cheap and _has_no_loop(body) and unsettled.isdisjoint(load.value for load in sources):
                uses = (use for reader in readers for use in uses_of(value, reader))
                is_safe = not can_fail(body) or _keeps_failures(value, body, list(uses))
                if is_safe and (streams < 2 or not _is_gathered(value, readers)):
                    self.fuse(op, readers)
                    continue
            if not others_settled:
                unsettled.add(value)

    def inline_read_once(self) -> None:
        """Readers go first, so that a map which several of them share has one reader by its turn."""
        for op in reversed(self.candidates()):
            value, body, readers = op.result, op.bodies[0], self.kernel_readers(op)
            if readers is None or any(size_of([body, *r.expressions]) > MOST_NODES for r in readers):
                continue
            uses = [use for reader in readers for use in uses_of(value, reader)]
            # A scan and some scatters run on one thread, so costly work is better done before them.
            serial = any(
                isinstance(r, ir.Scan) or (isinstance(r, ir.Scatter) and len(r.vars) < 2 and not r.unique)
                for r in readers
            )
            if serial and (placement.cost([body]) > 3 * _CHEAP or not _has_no_loop(body)):
                continue
            if _pays(value, body, readers, uses) and _keeps_failures(value, body, uses):
                self.fuse(op, readers)


def _pays(value: Value, body: Expr, readers: Sequence[ir.Kernel], uses: Sequence[Use]) -> bool:
    counts = {reader.count for reader in readers if isinstance(reader, ir.Filter)}
    for_kept = [use for use in uses if any(var.extent in counts for var in use[0].free)]
    if for_kept and placement.cost([body]) <= 4 * _CHEAP and _has_no_loop(body):
        # Computing a filter's operand again for the rows that it keeps beats storing it for all rows.
        others = [use for use in uses if use not in for_kept]
        return all(repeats_no_work(value, group) for group in (others, *([use] for use in for_kept)))
    return repeats_no_work(value, uses)


def _is_gathered(value: Value, readers: Sequence[ir.Kernel]) -> bool:
    """Whether rows of it are read by an index from data. Each stream would then be one more cache miss."""
    found = (load for reader in readers for load in loads(reader.expressions) if load.value is value)
    return value.rank > 1 and any(isinstance(load.indices[0], Index) for load in found)


def size_of(roots: Sequence[Expr]) -> int:
    return sum(1 for _ in walk(roots))


def _has_no_loop(body: Expr) -> bool:
    return not any(isinstance(expr, Reduce) for expr in walk([body]))
