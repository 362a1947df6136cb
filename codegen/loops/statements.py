"""The statements of the loop IR, and the kernels that are made of them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import ClassVar, TypeAlias

import torch

from latebind.codegen.loops.terms import Accumulator, Buffer, Local, Term
from latebind.lowering.tensor_ir.expr import Failure


@dataclass(eq=False)
class Statement:
    # The fields that hold its nested blocks, the names that it defines for the statements after it, and
    # the names that it binds inside those blocks. Any other field is an operand or a setting.
    blocks: ClassVar[tuple[str, ...]] = ()
    defines: ClassVar[tuple[str, ...]] = ()
    binds: ClassVar[tuple[str, ...]] = ()


Block: TypeAlias = list[Statement]


@dataclass(eq=False)
class Kernel:
    kind: str  # what its name starts with
    parameters: list[Buffer | Local]
    body: Block
    # On the GPU: the lanes of the outermost loop in one block, and the failures that it may report.
    block: int | None = None
    failures: list[Failure] = field(default_factory=list)


# What a GPU kernel calls `Kernel.block`. Triton's interpreter may run it with more lanes.
BLOCK = Local("BLOCK", is_numbered=False)
# Parameters of GPU kernels. They leave sizes and failures on the board, an array of integers on the device.
BOARD = Buffer("board", torch.int64, is_written=True, is_numbered=False)
# What a kernel reports for the first of its `failures`. The others follow it.
STAMP = Local("stamp", is_numbered=False)
# The number of rows in each part, for a kernel that has a block for each.
PART_LENGTH = Local("each", torch.int32, is_numbered=False)


# Values and memory


@dataclass(eq=False)
class Let(Statement):
    local: Local
    value: Term
    defines = ("local",)


@dataclass(eq=False)
class Variable(Statement):
    """Defines a local that may be assigned to. With no initial value, it is zero."""

    local: Local
    initial: Term | None
    defines = ("local",)


@dataclass(eq=False)
class Assign(Statement):
    local: Local
    value: Term


@dataclass(eq=False)
class Allocate(Statement):
    buffer: Buffer
    defines = ("buffer",)


@dataclass(eq=False)
class Store(Statement):
    """Addresses memory as `Read` does. With `atomic`, it combines the value with what is there.

    The value has the type that the buffer's elements are computed in. An int64 takes any integer or bool.
    """

    buffer: Buffer
    position: Term
    value: Term
    mask: Term | None = None
    stride: Term | None = None
    atomic: str | None = None


@dataclass(eq=False)
class Compress(Statement):
    """Stores the lanes of `mask` side by side, from `position` on. It may overwrite a whole vector there."""

    buffer: Buffer
    position: Term
    value: Term
    mask: Term


@dataclass(eq=False)
class Mark(Statement):
    """Sets a selection's bit for each lane that `keep` holds in."""

    selection: Buffer
    position: Term
    keep: Term
    is_aligned: bool = True  # The first lane's position is a multiple of the vector's width.


@dataclass(eq=False)
class Prefetch(Statement):
    """Asks for a row that will be needed soon. `start` may be out of bounds."""

    buffer: Buffer
    start: Term
    length: Term


# Accumulators


@dataclass(eq=False)
class Start(Statement):
    """Defines an accumulator, which holds the identity unless `initial` is given."""

    accumulator: Accumulator
    initial: Term | None = None
    columns: tuple[Term, Term] | None = None  # the range that an array of results covers
    defines = ("accumulator",)


@dataclass(eq=False)
class Accumulate(Statement):
    accumulator: Accumulator
    value: Term
    mask: Term | None = None
    column: Term | None = None


@dataclass(eq=False)
class EndRow(Statement):
    """Tells an array of results that each column has had another term."""

    accumulator: Accumulator


# Checks. On the CPU a failure ends the call. On the GPU it is reported, and later masks leave its lanes out.


@dataclass(eq=False)
class Fail(Statement):
    when: Term
    failure: Failure
    shown: list[Term] = field(default_factory=list)


@dataclass(eq=False)
class CheckIndex(Statement):
    """Defines `local` as a position from data that lies in [0, size), and `is_valid` as where it did."""

    local: Local
    position: Term
    size: Term
    wrap_negative: bool
    failure: Failure
    mask: Term | None = None
    is_valid: Local | None = None
    defines = ("local", "is_valid")


# Decisions at run time


@dataclass(eq=False)
class If(Statement):
    condition: Term
    body: Block
    otherwise: Block | None = None
    blocks = ("body", "otherwise")


@dataclass(eq=False)
class IfAnyLane(Statement):
    """Runs its body for the lanes where `condition` holds, and skips it if there are none."""

    mask: Local
    condition: Term
    body: Block
    blocks, binds = ("body",), ("mask",)


@dataclass(eq=False)
class ReturnIf(Statement):
    """Leaves the kernel if any of the conditions holds."""

    conditions: list[Term]


# Loops


@dataclass(eq=False)
class Loop(Statement):
    body: Block
    blocks: ClassVar[tuple[str, ...]] = ("body",)


@dataclass(eq=False)
class SerialLoop(Loop):
    index: Local
    start: Term
    stop: Term
    step: int = 1
    binds = ("index",)


@dataclass(eq=False)
class VectorLoop(Loop):
    """Steps a vector at a time. `index` is the first lane's, and `mask` has the lanes before `stop`."""

    index: Local
    mask: Local
    start: Term
    stop: Term
    binds = ("index", "mask")


@dataclass(eq=False)
class RowLoop(Loop):
    """Visits each row that a flat range touches, with its columns [first, last) that lie in the range."""

    row: Local
    first: Local
    last: Local
    start: Term
    stop: Term
    width: Term
    binds = ("row", "first", "last")


@dataclass(eq=False)
class KeptRowsLoop(Loop):
    """Visits a range of a filter's kept rows in runs [first, last), whose positions it lists in `rows`."""

    first: Local
    last: Local
    rows: Buffer
    selection: Buffer
    start: Term
    stop: Term
    binds = ("first", "last", "rows")


@dataclass(eq=False)
class OwnedLoop(Loop):
    """Takes, in order, the steps that write a row in `owned`. `ahead` is a later one of them.

    Threads that own different rows can then scatter without atomics.
    """

    index: Local
    ahead: Local
    start: Term
    stop: Term
    owned: tuple[Term, Term]
    find_row: Block  # ends in a `Yield`
    blocks, binds = ("find_row", "body"), ("index", "ahead")


@dataclass(eq=False)
class Yield(Statement):
    value: Term


@dataclass(eq=False)
class Pieces:
    """[0, count) in several pieces for each thread, which start at multiples of `alignment`."""

    count: Term
    alignment: Term


@dataclass(eq=False)
class Shares:
    """[0, count) in one piece for each thread."""

    count: Term


@dataclass(eq=False)
class Segments:
    """The flat range of `count` segments by `width` columns, in pieces with equally many rows."""

    offsets: Buffer
    count: Term
    width: Term


@dataclass(eq=False)
class SelectionBlocks:
    """The rows that a filter tests, in whole blocks of bits. The kept ones are counted afterwards."""

    selection: Buffer


Partition: TypeAlias = Pieces | Shares | Segments | SelectionBlocks


@dataclass(eq=False)
class ParallelLoop(Loop):
    """Runs its body on each piece [begin, end). `work` decides at run time how many threads take part."""

    begin: Local
    end: Local
    partition: Partition
    work: Term | None  # None keeps it on one thread.
    scratch: list[Buffer]
    binds = ("begin", "end", "scratch")


@dataclass(eq=False)
class TileLoop(Loop):
    """A GPU loop that gives the tile an axis of `lanes`. With no `steps`, one tile covers it."""

    lanes: Term
    first: Local | None = None  # the first lane's step
    steps: tuple[Term, Term, Term] | None = None  # start, stop and stride
    binds = ("first",)
