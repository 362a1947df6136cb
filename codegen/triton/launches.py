"""Prints the host's dealings with the device: launches, and reads of the sizes that they leave there.

A size from data stays on the board until the host cannot go on without it. That read then brings
back every size that is ready, and the status of the checks.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from latebind.codegen.triton import bounds, host_numbers, kernels, syntax
from latebind.codegen.triton.host_numbers import size_text
from latebind.codegen.triton.kernels import KernelBody, Posting
from latebind.lowering import expr as expressions
from latebind.lowering import ir, sizes
from latebind.lowering.errors import Location
from latebind.lowering.expr import Expr, Failure
from latebind.lowering.passes.memory import storage_of
from latebind.lowering.printer import tensor_names
from latebind.lowering.sizes import Size, Symbol
from latebind.lowering.values import Storage, Value

# The reason given for a read that brings back no size.
STATUS_READ = "to see whether a check failed"
# The board starts with two stamps, and then the integers that a failure shows.
_STAMPS = 2


class LaunchPrinter:
    def __init__(self, program: ir.Program, device: torch.device) -> None:
        self.device, self.names, self.ops = device, tensor_names(program), list(ir.all_ops(program.body))
        self.lines: list[str] = []
        self.location: Location | None = None
        self.slots: dict[Symbol, int] = {}
        self.may_have_failed = False
        # Definitions and checks for the device, which one kernel runs before the next launch or read.
        self.waiting: list[Posting | ir.Check] = []
        self._released: list[str] = []  # memory that only those still read
        # The host's names for the numbers that the device has just computed for it.
        self.received: dict[Expr, str] = {}
        self.board_length = _STAMPS + max(
            [2, *(len(op.shown) for op in self.ops if isinstance(op, ir.Check))]
        )
        self.functions: dict[str, tuple[str, list[str]]] = {}  # by text: the name, and the source lines
        self.failures: list[Failure] = []
        self.host_reads: list[tuple[str, Location | None]] = []
        self._temporaries = itertools.count()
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

    def memory(self, storage: Storage) -> str:
        return self.names[storage.first]

    def fresh(self, prefix: str) -> str:
        return f"{prefix}{next(self._temporaries)}"

    def call(self, opening: str, arguments: Iterable[object]) -> None:
        self.lines += syntax.wrapped(f"{opening}(", [str(argument) for argument in arguments])

    def failure_number(self, *failures: Failure) -> int:
        self.failures += failures
        return len(self.failures) - len(failures)

    def stamp(self, *failures: Failure) -> str:
        self.may_have_failed = True
        return f"call.stamp({self.failure_number(*failures)})"

    # Sizes on the device

    def new_slot(self) -> int:
        self.board_length += 1
        return self.board_length - 1

    def is_evaluable(self, expr: Expr) -> bool:
        return host_numbers.is_evaluable(expr, self.is_number)

    def is_known(self, expr: Expr) -> bool:
        return self.is_evaluable(expr) and expressions.symbols([expr]).isdisjoint(self.slots)

    def number(self, expr: Expr) -> str:
        return host_numbers.number_text(expr, self.received, lambda value: self.memory(storage_of(value)))

    def define_or_check(self, op: ir.Define | ir.Check) -> None:
        if all(map(self.is_known, op.expressions)):
            self._on_host(op)
        elif isinstance(op, ir.Check):
            self.waiting.append(op)
        else:
            self.slots[op.results[0]] = slot = self.new_slot()
            self.waiting.append(Posting(op.value, slot, op.results[0]))

    def _on_host(self, op: ir.Define | ir.Check) -> None:
        if isinstance(op, ir.Define):
            self.lines.append(f"{op.results[0].name} = {self.number(op.value)}")
            return
        arguments = [str(self.failure_number(op.failure)), *map(self.number, op.shown)]
        self.lines.append(f"if not ({self.number(op.condition)}):  {syntax.comment(op.failure.message)}")
        self.lines += syntax.indented(syntax.wrapped("raise call.error(", arguments))

    def run_waiting(self) -> None:
        steps, self.waiting = self.waiting, []
        if steps:
            self.launch("sizes", kernels.print_scalars(self, steps))
        self.lines += [f"del {name}" for name in self._released]
        self._released = []

    def release(self, storage: Storage) -> None:
        self._released.append(self.memory(storage))
        if not self.waiting:
            self.run_waiting()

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
        self.run_waiting()
        self.host_reads.append((reason, self.location))
        self.lines.append(f"board = call.read()  # {reason}")
        self.lines += [f"{symbol.name} = board[{slot}]" for symbol, slot in self.slots.items()]
        self.slots, self.may_have_failed = {}, False
        for posting in postings:
            dtype, name = posting.value.dtype, self.fresh("n")
            kind = (
                "numbers.from_bits" if dtype.is_floating_point else "bool" if dtype == torch.bool else "int"
            )
            self.lines.append(f"{name} = {kind}(board[{posting.slot}])")
            self.received[posting.value] = name
        for check in afterwards:
            self._on_host(check)

    def settle(self) -> None:
        """Notes that the host is about to wait for the status, if there can be any."""
        self.run_waiting()
        if self.may_have_failed:
            self.host_reads.append((STATUS_READ, self.location))
        self.may_have_failed = False

    def ensure_bounded(self, *needed: Size) -> None:
        unbounded = [size for size in needed if not bounds.is_worth_bounding(size, self.slots)]
        self.learn(unbounded, "a size has no bound worth allocating for")

    def capacity(self, size: Size) -> str:
        """A number no less than `size`, which `ensure_bounded` has seen."""
        bound = bounds.upper_bound(size, self.slots)
        assert bound is not None
        if size.free_symbols.isdisjoint(self.slots):
            return size_text(size)
        exact = size_text(size, lambda s: f"board[{self.slots[s]}]" if s in self.slots else s.name)
        return f"call.capacity({size_text(bound)}, lambda board: {exact})"

    # Launches

    def launch(self, kind: str, body: KernelBody, parts: str | None = None) -> str:
        """Launches a lane for each row or, given the name for them, a block for each of the rows' parts."""
        parameters = body.parameters
        guard = []
        if self.may_have_failed:
            board = parameters.board()
            test = f"failed_before({board}, stamp)" if parameters.failures else f"tl.load({board}) != 0"
            guard = [f"if {test}:", "    return"]
        numbers = dict(parameters.numbers)
        if parameters.failures:
            numbers[self.stamp(*parameters.failures)] = "stamp"
        name = self._function(kind, body, [*numbers.values(), *["each"] * bool(parts)], guard)
        operands = [syntax.as_tuple(key[0] for key in parameters.pointers), syntax.as_tuple(numbers)]
        operands += [f"reach={self._reach(parameters.reaches)}"] * bool(parameters.reaches)
        if parts is not None:
            self.call(f"{name}.in_parts", ["call", parts, *operands])
            return name
        if body.columns is not None:
            operands.append(f"columns={self._bound(body.columns) or 0}")
        self.call(name, ["call", self.capacity(body.rows), *operands])
        return name

    def _function(self, kind: str, body: KernelBody, numbers: Sequence[str], guard: Sequence[str]) -> str:
        pointers = body.parameters.pointers
        types = [str(dtype) for _, dtype, _ in pointers]
        names = [*pointers.values(), *numbers, "BLOCK: tl.constexpr", "INDEX: tl.constexpr"]
        # The interpreter gives an integer the narrowest type that holds it.
        widened = [
            f"{name} = {name}.to(tl.int64)" for name in numbers if not name.startswith(("slot", "each"))
        ]
        lines = [
            *syntax.wrapped("@kernel(", [*types, f"block={body.block}"]),
            *syntax.wrapped("def KERNEL(", names, "):"),
            *syntax.indented([*widened, *guard, *body.lines]),
        ]
        name, locations = self.functions.setdefault("\n".join(lines), (f"{kind}_{len(self.functions)}", []))
        if self.location and str(self.location) not in locations:
            locations.append(str(self.location))
        return name

    def _bound(self, size: Size) -> str | None:
        bound = bounds.upper_bound(size, self.slots)
        return None if bound is None else size_text(bound)

    def _reach(self, reaches: Sequence[Size]) -> str:
        found: list[Any] = [bounds.upper_bound(reach, self.slots) for reach in dict.fromkeys(reaches)]
        if None in found:
            return "UNBOUNDED"
        # Constant terms matter only if they are large themselves.
        varying = {bound - c if abs(c := bound.as_coeff_Add()[0]) < 1 << 20 else bound for bound in found}
        greatest: list[Size] = []
        for bound in sorted(varying, key=lambda size: (-sizes.estimate(size), size_text(size))):
            if not any(sizes.at_most(bound, other) for other in greatest):
                greatest.append(bound)
        texts = [size_text(bound) for bound in greatest]
        return texts[0] if len(texts) == 1 else f"max({', '.join(texts)})"
