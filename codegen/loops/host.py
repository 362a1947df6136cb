"""The statements of the host program, which holds the memory and launches the kernels.

They name tensors and sizes as the tensor IR does. `If`, `Let` and the like are those of kernels.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TypeAlias

import torch

from latebind.codegen.loops.statements import Block, Kernel, Statement
from latebind.codegen.loops.terms import Buffer, Local, Term
from latebind.lowering.errors import Location
from latebind.lowering.tensor_ir import ir
from latebind.lowering.tensor_ir.expr import Expr, Failure
from latebind.lowering.tensor_ir.sizes import Size, Symbol
from latebind.lowering.tensor_ir.values import Storage, Value


@dataclass(eq=False)
class Module:
    body: Block
    names: dict[Value, str]
    # In the order that the host numbers them.
    fallbacks: list[ir.Fallback]


@dataclass(eq=False)
class Window:
    """A tensor as PyTorch sees it. If it `is_whole`, the host already holds its memory in this form."""

    value: Value
    storage: Storage
    strides: tuple[Size, ...]
    is_whole: bool = False


Operand: TypeAlias = Window | Term


@dataclass(eq=False)
class SourceLine(Statement):
    """The user's line that the next statements come from."""

    location: Location


@dataclass(eq=False)
class Inputs(Statement):
    params: list[Value | Symbol | None]
    symbols: dict[Symbol, ir.Place]
    read: dict[Value, Storage]  # the tensors whose elements are needed
    dynamic: set[Value]  # those whose layout has symbols. The caller guards the others'.


@dataclass(eq=False)
class Outputs(Statement):
    operands: list[Operand]


# Memory


@dataclass(eq=False)
class NewTensor(Statement):
    """Allocates memory that PyTorch will see."""

    tensor: Window
    device: torch.device | None = None  # unless it is the kernels'


@dataclass(eq=False)
class Extend(Statement):
    """Memory that starts with the elements of `base`, and is its memory if that has room."""

    storage: Storage
    base: Storage
    old_shape: list[Term]
    shape: list[Term]


@dataclass(eq=False)
class NewScratch(Statement):
    storage: Storage
    shape: list[Term]
    device: torch.device | None = None


@dataclass(eq=False)
class Release(Statement):
    storage: Storage


@dataclass(eq=False)
class PointInto(Statement):
    """Finds a tensor in memory that was allocated for another."""

    value: Value
    storage: Storage


# Numbers


@dataclass(eq=False)
class Define(Statement):
    symbol: Symbol
    value: Term


@dataclass(eq=False)
class Check(Statement):
    condition: Term
    failure: Failure
    shown: list[Term]


# Regions


@dataclass(eq=False)
class Declare(Statement):
    """The numbers that `HandOn` will assign."""

    symbols: list[Symbol]
    flag: Local | None = None
    defines = ("flag",)


@dataclass(eq=False)
class HandOn(Statement):
    """Assigns all at once: an item may be, or be computed from, one of the receivers."""

    tensors: list[tuple[Storage, Storage]]
    numbers: list[tuple[Symbol, Term]]
    flag: tuple[Local, Term] | None = None  # a loop's, which no item reads

    @property
    def pairs(self) -> list[tuple[Storage | Symbol | Local, Storage | Term]]:
        return [*self.tensors, *self.numbers, *([self.flag] if self.flag else [])]


@dataclass(eq=False)
class While(Statement):
    flag: Local
    body: Block
    blocks = ("body",)


# Calls

Argument: TypeAlias = Value | Storage | Buffer | Term


@dataclass(eq=False)
class Launch(Statement):
    kernel: Kernel
    arguments: list[Argument]  # for each of its parameters
    op: ir.Op | None
    location: Location | None
    grid: Grid | None = None


@dataclass(eq=False)
class CallRoutine(Statement):
    op: ir.Call
    numbers: dict[Expr, Term]  # for the expressions among its arguments
    # On the GPU: its tensors, and the stamp of the failure that it may report.
    windows: dict[Value, Window] = field(default_factory=dict)
    stamp: Term | None = None
    widths: tuple[int, ...] | None = None  # that its kernels are compiled for: 0 for one that varies


@dataclass(eq=False)
class CallAten(Statement):
    op: ir.Fallback
    number: int
    operands: list[Operand]
    results: dict[Value, Storage]
    symbols: dict[Symbol, ir.Place]


# Filters on the CPU, which leave a bit for each row


@dataclass(eq=False)
class NewSelection(Statement):
    rows: Value
    bits: Storage
    length: Term


@dataclass(eq=False)
class CountKept(Statement):
    symbol: Symbol
    rows: Value


@dataclass(eq=False)
class ListKept(Statement):
    """Writes the positions of the kept rows into `rows`, and releases the bits."""

    rows: Value
    bits: Storage


# The GPU

# The board starts with two stamps. Then come the integers that a failure shows, and then the sizes.
FIRST_SHOWN = 2


@dataclass(eq=False)
class GpuModule(Module):
    board_length: int
    # Each place where the host waits for the device: why, and the user's line.
    host_reads: list[tuple[str, Location | None]]


@dataclass(eq=False)
class Grid:
    # A lane is launched for each row. With None, a block is launched for each part of the last `Cut`.
    rows: Term | None
    # A bound of the columns that the blocks along the second axis share: 0 if none is known.
    columns: Size | None
    # No position in the kernel exceeds all of these, so they choose the width of `INDEX`. None: no bound.
    reach: list[Size] | None


@dataclass(eq=False)
class Cut(Statement):
    """Cuts `rows` into parts of whole blocks, for the launches that follow."""

    rows: Term
    block: int


@dataclass(eq=False)
class ListMarked(Statement):
    """Writes the positions of the marked rows, and leaves their count in a slot of the board."""

    rows: Storage
    marks: Storage
    tallies: Storage
    slot: int


@dataclass(eq=False)
class MultiplyRows(Statement):
    """A matmul of contiguous rows. There are `rows_for_each` times a slot's count, and at most `room`."""

    out: Storage
    left: Storage
    right: Window
    bias: Window | None
    slot: int
    rows_for_each: Term
    room: Term
    allows_tf32: bool


@dataclass(eq=False)
class SideBySide(Statement):
    """No launch in it depends on another, so those of one kernel become one."""

    body: Block
    blocks = ("body",)


@dataclass(eq=False)
class ReadBoard(Statement):
    """Waits for the device, and takes these sizes and numbers from their slots."""

    reason: str
    sizes: dict[Symbol, int]
    numbers: list[tuple[Local, int]]
    defines = ("numbers",)


@dataclass(eq=False)
class Capacity(Term):
    """A number no less than `size`, whose symbols are in these slots. It is `bound`, unless that is vast."""

    size: Size
    bound: Size
    slots: dict[Symbol, int]
    dtype = torch.int64


@dataclass(eq=False)
class HeldBy(Term):
    """The number in a 0-d tensor that the host holds."""

    storage: Storage
    dtype: torch.dtype


@dataclass(eq=False)
class LengthOf(Term):
    storage: Storage
    dtype = torch.int64


class PartCount(Term):
    """How many parts the last `Cut` made."""

    dtype = torch.int64


class PartLength(Term):
    """How many rows each of those parts has."""

    dtype = torch.int32


@dataclass(eq=False)
class Stamp(Term):
    """What a launch reports for the first of these failures. It also orders the launches."""

    failures: list[Failure]
    dtype = torch.int64
