"""The values of the loop IR, and the names that hold them.

A term has no effect. It is a scalar, or a vector with a value in each lane: of a SIMD register on the
CPU, and of a tile on the GPU.
"""

from __future__ import annotations

import enum
from dataclasses import KW_ONLY, dataclass, field
from typing import TypeAlias

import torch

from latebind.lowering.tensor_ir import dtypes, sizes
from latebind.lowering.tensor_ir.dtypes import Number
from latebind.lowering.tensor_ir.sizes import Size, Symbol


class IndexType(enum.Enum):
    """The type of a position on the GPU: 32 bits wide in the launches where that is enough, else 64."""

    INDEX = "index"


INDEX = IndexType.INDEX
DType: TypeAlias = torch.dtype | IndexType


class Term:
    dtype: DType
    is_vector: bool = False


@dataclass(eq=False)
class Name:
    """Something that one statement or parameter defines. A printer numbers those that share a `name`."""

    name: str
    _: KW_ONLY
    is_numbered: bool = True


@dataclass(eq=False)
class Local(Name, Term):
    dtype: DType = torch.int64
    is_vector: bool = False
    # It is neither shared nor hoisted, so a printer may write its definition where it is read.
    may_inline: bool = False


class Memory(enum.Enum):
    TENSOR = "tensor"
    STACK = "stack"
    SCRATCH = "scratch"  # from the host, and one for each thread
    SELECTION = "selection"  # a bit for each row that a filter tests


@dataclass(eq=False)
class Buffer(Name):
    dtype: torch.dtype
    is_written: bool = False
    memory: Memory = Memory.TENSOR
    length: Term | None = None  # of one that the kernel allocates


class Method(enum.Enum):
    """How an accumulator combines its terms."""

    PLAIN = "plain"
    CASCADED = "cascaded"  # in levels, so that the error of a long sum grows slowly
    INTERLEAVED = "interleaved"  # in two sums that take turns, so that neither waits
    COUNTING = "counting"  # by counting the active lanes, as every term is 1


@dataclass(eq=False)
class Accumulator(Name):
    """The running result of a reduction or a scan."""

    combine: str  # add, mul, maximum or minimum
    dtype: torch.dtype
    is_vector: bool = False
    method: Method = Method.PLAIN
    # If set, it is an array, with a result for each of up to this many columns.
    columns: int | None = None
    # On the GPU: the number of lanes along each axis, the innermost loop's first.
    tile: tuple[Term, ...] = ()

    @property
    def identity(self) -> Literal:
        value = dtypes.identity(self.combine, self.dtype)
        return Literal(bool(value) if self.dtype == torch.bool else value, self.dtype)


@dataclass(eq=False)
class Literal(Term):
    value: Number
    dtype: torch.dtype
    is_weak: bool = False  # It may take its type from the operand beside it.


@dataclass(eq=False)
class Extent(Term):
    """A size. In a kernel, `symbols` has the local that holds each of its symbols."""

    size: Size
    symbols: dict[Symbol, Local] = field(default_factory=dict)
    dtype = torch.int64


def integer(value: int) -> Extent:
    return Extent(sizes.size(value))


ZERO, ONE = integer(0), integer(1)


def is_zero(term: Term) -> bool:
    return isinstance(term, Extent) and term.size == 0


@dataclass(eq=False)
class Linear(Term):
    """`constant + sum(term * coefficient)`, with at least one term."""

    terms: list[tuple[Term, Term]]
    constant: Term = ZERO

    def __post_init__(self) -> None:
        self.dtype = self.terms[0][0].dtype
        self.is_vector = any(term.is_vector for term, _ in self.terms)


def difference(term: Term, first: Term) -> Term:
    return term if is_zero(first) else Linear([(term, ONE), (first, integer(-1))])


# Functions of positions, beside those of `lowering.functions`. Their operands are never negative.
POSITION_FUNCTIONS = ("quotient", "modulo", "lesser")


@dataclass(eq=False)
class Call(Term):
    """A pointwise function. `and` and `add` take any number of arguments."""

    function: str
    arguments: list[Term]
    dtype: DType

    def __post_init__(self) -> None:
        self.is_vector = any(argument.is_vector for argument in self.arguments)


def predicate(function: str, *arguments: Term) -> Call:
    return Call(function, list(arguments), torch.bool)


def select(condition: Term, then: Term, otherwise: Term) -> Call:
    return Call("where", [condition, then, otherwise], then.dtype)


def acts_as_or(combine: str) -> bool:
    """Whether it is `or` on bools. The others are `and`."""
    return combine in ("add", "maximum")


def combined(combine: str, first: Term, second: Term) -> Call:
    if first.dtype == torch.bool:
        return predicate("or" if acts_as_or(combine) else "and", first, second)
    return Call(combine, [first, second], first.dtype)


@dataclass(eq=False)
class Cast(Term):
    """A change of type. A narrow `target` rounds as storing and loading would."""

    operand: Term
    target: DType

    def __post_init__(self) -> None:
        self.dtype = self.target if isinstance(self.target, IndexType) else dtypes.computed(self.target)
        self.is_vector = self.operand.is_vector


@dataclass(eq=False)
class Read(Term):
    """The elements at `position`, in the lanes of `mask`.

    A vector of positions is a gather. With `stride`, `position` is the first lane's.
    """

    buffer: Buffer
    position: Term
    mask: Term | None = None
    stride: Term | None = None

    def __post_init__(self) -> None:
        self.dtype = dtypes.computed(self.buffer.dtype)
        self.is_vector = self.position.is_vector or (self.mask is not None and self.mask.is_vector)


@dataclass(eq=False)
class Total(Term):
    """What an accumulator holds, lane by lane."""

    accumulator: Accumulator
    column: Term | None = None

    def __post_init__(self) -> None:
        self.dtype, self.is_vector = self.accumulator.dtype, self.accumulator.is_vector


@dataclass(eq=False)
class Fold(Term):
    """The lanes of the innermost loop, combined. On the GPU, the outer loops' lanes remain."""

    combine: str
    operand: Term
    is_vector: bool = False

    def __post_init__(self) -> None:
        self.dtype = self.operand.dtype


@dataclass(eq=False)
class Prefix(Term):
    """For each lane of the innermost loop, its value combined with those of the lanes before it."""

    combine: str
    operand: Term
    is_vector = True

    def __post_init__(self) -> None:
        self.dtype = self.operand.dtype


@dataclass(eq=False)
class LaneNumber(Term):
    """0, 1, 2 and so on, along a new axis of a tile that has `outer_axes` already."""

    lanes: Term
    outer_axes: int = 0
    dtype: DType = INDEX
    is_vector = True


class Operation(enum.Enum):
    """What a target provides, with the number of arguments that it takes."""

    ANY = "any", 1  # whether a mask has a lane set
    COUNT_LANES = "count_lanes", 1  # how many it has set
    ALL_LANES = "all_lanes", 0
    BROADCAST = "broadcast", 1
    IOTA = "iota", 1  # consecutive integers, from the first lane's
    VECTOR_WIDTH = "vector_width", 0
    PREFETCH_DISTANCE = "prefetch_distance", 0
    BITCAST = "bitcast", 1
    AS_INDEX = "as_index", 1  # of a loop's counter, or of a plain number
    BLOCK_NUMBER = "block_number", 1  # along an axis of the grid
    BLOCK_COUNT = "block_count", 1
    LONGEST = "longest", 2  # the greatest of some lengths, in the lanes of a mask
    FAILED_BEFORE = "failed_before", 0  # whether an earlier launch than this one has failed

    def __init__(self, spelling: str, arity: int) -> None:
        self.spelling, self.arity = spelling, arity


@dataclass(eq=False)
class Intrinsic(Term):
    operation: Operation
    arguments: list[Term] = field(default_factory=list)
    dtype: DType = torch.int64
    is_vector: bool = False


ALL_LANES = Intrinsic(Operation.ALL_LANES, [], torch.bool, is_vector=True)
