"""Schedules the host's dealings with the device: launches, and reads of the sizes that they leave there.

A size from data stays on the board until the host cannot go on without it. That read then brings
back every size that is ready, and the status of the checks.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence

import torch

from latebind.codegen.loops import host, terms
from latebind.codegen.loops.statements import PART_LENGTH, STAMP, Block, Kernel, ReturnIf
from latebind.codegen.loops.terms import Buffer, Extent, Local, Term
from latebind.codegen.schedule.gpu import host_numbers
from latebind.codegen.schedule.gpu.kernels import KernelBody, Posting, schedule_scalars
from latebind.codegen.schedule.gpu.parameters import Parameters
from latebind.codegen.schedule.host import HostScheduler
from latebind.lowering.errors import Location
from latebind.lowering.tensor_ir import bounds, ir, sizes
from latebind.lowering.tensor_ir import expr as expressions
from latebind.lowering.tensor_ir.expr import Expr, Failure
from latebind.lowering.tensor_ir.sizes import Size, Symbol
from latebind.lowering.tensor_ir.values import Storage, Value, storage_of

# The reason given for a read that brings back no size.
STATUS_READ = "to see whether a check failed"


def _can_fail(op: ir.Op) -> bool:
    if isinstance(op, ir.Check) or (isinstance(op, ir.Call) and op.description.failure):
        return True
    return any(map(expressions.can_fail, op.expressions))


class LaunchScheduler(HostScheduler):
    def __init__(self, program: ir.Program, device: torch.device) -> None:
        super().__init__(program)
        self.device = device
        # The board's slot for each size that the host does not know.
        self.slots: dict[Symbol, int] = {}
        # Whether a launch may have failed since the host last looked.
        self.may_have_failed = False
        # Whether the launches are being scheduled to share one. Their kernels must then print alike.
        self.is_side_by_side = False
        # Definitions and checks for the device, which one kernel runs before the next launch or read.
        self.waiting: list[Posting | ir.Check] = []
        self._released: list[Storage] = []  # memory that only those still read
        # The numbers that the device has just computed for the host.
        self.received: dict[Expr, Local] = {}
        most_shown = max([2, *(len(op.shown) for op in self.ops if isinstance(op, ir.Check))])
        self.board_length = host.FIRST_SHOWN + most_shown
        self.host_reads: list[tuple[str, Location | None]] = []
        from_aten = (value for op in self.ops if isinstance(op, ir.Fallback) for value in op.tensors)
        given = (value for value in program.body.params if isinstance(value, Value))
        self._numbers = {value for value in (*given, *from_aten) if self._is_host_scalar(value)}

    def _is_host_scalar(self, value: Value) -> bool:
        """Under the interpreter, only those that may be Python numbers: the others are on its device."""
        if value.rank or value.device.type != "cpu":
            return False
        return self.device.type != "cpu" or value.dtype in (torch.float64, torch.bool)

    def is_number(self, value: Value) -> bool:
        first = storage_of(value).first
        return first in self._numbers and value.dtype == first.dtype

    def stamp(self, failures: Sequence[Failure]) -> host.Stamp:
        self.may_have_failed = True
        return host.Stamp(list(failures))

    # Sizes on the device

    def new_slot(self) -> int:
        self.board_length += 1
        return self.board_length - 1

    def is_evaluable(self, expr: Expr) -> bool:
        return host_numbers.is_evaluable(expr, self.is_number)

    def is_known(self, expr: Expr) -> bool:
        return self.is_evaluable(expr) and expressions.symbols([expr]).isdisjoint(self.slots)

    def number(self, expr: Expr) -> Term:
        return host_numbers.host_term(expr, self.received)

    def define_or_check(self, op: ir.Define | ir.Check) -> None:
        if all(map(self.is_known, op.expressions)):
            super().define_or_check(op)
        elif isinstance(op, ir.Check):
            self.waiting.append(op)
        else:
            self.slots[op.results[0]] = slot = self.new_slot()
            self.waiting.append(Posting(op.value, slot, op.results[0]))

    def flush(self) -> None:
        steps, self.waiting = self.waiting, []
        if steps:
            self.launch("sizes", schedule_scalars(self, steps))
        self.body += map(host.Release, self._released)
        self._released = []

    def release(self, storage: Storage) -> None:
        self._released.append(storage)
        if not self.waiting:
            self.flush()

    def learn(self, needed: Iterable[Expr | Size], reason: str) -> None:
        """Makes these known to the host, with one read at most."""
        needed = list(needed)
        numbers = [item for item in needed if isinstance(item, Expr)]
        postings = [Posting(e, self.new_slot()) for e in dict.fromkeys(numbers) if not self.is_evaluable(e)]
        symbols = expressions.symbols(numbers).union(
            *(s.free_symbols for s in needed if not isinstance(s, Expr))
        )
        if not postings and symbols.isdisjoint(self.slots):
            return
        # Checks on sizes alone need no launch, now that the host is about to have the sizes.
        afterwards: list[ir.Check] = []
        while not postings and self.waiting and isinstance(last := self.waiting[-1], ir.Check):
            if expressions.loads(last.expressions) or not all(map(self.is_evaluable, last.expressions)):
                break
            afterwards.insert(0, last)
            self.waiting.pop()
        self.waiting += postings
        self.flush()
        self.received.update((posting.value, Local("n", posting.value.dtype)) for posting in postings)
        taken = [(self.received[posting.value], posting.slot) for posting in postings]
        self.body.append(host.ReadBoard(reason, self.slots, taken))
        self.host_reads.append((reason, self.location))
        self.slots, self.may_have_failed = {}, False
        for check in afterwards:
            super().define_or_check(check)

    def settle(self) -> None:
        """Notes that the host is about to wait for the status, if there can be any."""
        self.flush()
        if self.may_have_failed:
            self.host_reads.append((STATUS_READ, self.location))
        self.may_have_failed = False

    @contextlib.contextmanager
    def nested(self, repeats: ir.Block | None = None) -> Iterator[Block]:
        """The block may not run, so the sizes that it reads are not known after it."""
        self.flush()
        if repeats is not None:  # A step must not run after the one before it has failed.
            self.may_have_failed |= any(map(_can_fail, ir.all_ops(repeats)))
        slots, may_have_failed = dict(self.slots), self.may_have_failed
        with super().nested() as body:
            yield body
            self.flush()
        self.slots, self.may_have_failed = slots, self.may_have_failed or may_have_failed

    def ensure_bounded(self, *needed: Size) -> None:
        unbounded = [size for size in needed if not bounds.has_linear_bound(size, self.slots)]
        self.learn(unbounded, "a size has no bound worth allocating for")

    def capacity(self, size: Size) -> Term:
        """A number no less than `size`, which `ensure_bounded` has seen."""
        if size.free_symbols.isdisjoint(self.slots):
            return Extent(size)
        bound = bounds.upper_bound(size, self.slots)
        assert bound is not None
        return host.Capacity(size, bound, dict(self.slots))

    # Launches

    def launch(self, kind: str, body: KernelBody, op: ir.Op | None = None, in_parts: bool = False) -> None:
        """Launches a lane for each row or, if `in_parts`, a block for each part of the last `Cut`."""
        parameters = body.parameters
        guard = [ReturnIf([_has_failed(parameters)])] if self.may_have_failed or self.is_side_by_side else []
        arguments: dict[Buffer | Local, host.Argument] = {}
        arguments.update(parameters.buffers.items())
        arguments.update(parameters.numbers.items())
        if parameters.failures:
            arguments[STAMP] = self.stamp(parameters.failures)
        if in_parts:
            arguments[PART_LENGTH] = host.PartLength()
        kernel = Kernel(kind, list(arguments), [*guard, *body.statements], body.block, parameters.failures)
        columns = None if body.columns is None else bounds.upper_bound(body.columns, self.slots) or sizes.ZERO
        rows = None if in_parts else self.capacity(body.rows)
        grid = host.Grid(rows, columns, self._reach(parameters.reaches))
        self.body.append(host.Launch(kernel, list(arguments.values()), op, self.location, grid))

    def _reach(self, reaches: Sequence[Size]) -> list[Size] | None:
        """The fewest bounds that cover these, or None if one has no bound."""
        varying: set[Size] = set()
        for reach in dict.fromkeys(reaches):
            bound = bounds.upper_bound(reach, self.slots)
            if bound is None:
                return None
            constant = bound.as_coeff_Add()[0]  # It matters only if it is large itself.
            varying.add(bound - constant if abs(constant) < 1 << 20 else bound)
        greatest: list[Size] = []
        for bound in sorted(varying, key=lambda size: (-sizes.estimate(size), sizes.to_text(size))):
            if not any(sizes.at_most(bound, other) for other in greatest):
                greatest.append(bound)
        return greatest


def _has_failed(parameters: Parameters) -> Term:
    """A kernel that can fail itself must not take its own failure for an earlier launch's."""
    board = parameters.board()
    if parameters.failures:
        return terms.Intrinsic(terms.Operation.FAILED_BEFORE, [], torch.bool)
    return terms.predicate("ne", terms.Read(board, terms.ZERO), terms.ZERO)
