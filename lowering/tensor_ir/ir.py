"""The tensor IR: typed SSA operations in nested blocks.

Maps, scans, scatters and filters describe one element by a scalar expression, so views, gathers and
reductions are all maps, and fusion is substitution.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, ClassVar, TypeAlias

from latebind.lowering.errors import Location
from latebind.lowering.library import ROUTINES
from latebind.lowering.library.registry import Routine
from latebind.lowering.tensor_ir import expr
from latebind.lowering.tensor_ir.expr import Expr, Failure, Var, vars_of
from latebind.lowering.tensor_ir.sizes import Size, Symbol
from latebind.lowering.tensor_ir.values import Storage, Value

Operand: TypeAlias = Value | Expr
Definition: TypeAlias = Value | Symbol


def leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, list | tuple | dict):
        for item in tree.values() if isinstance(tree, dict) else tree:
            yield from leaves(item)
    else:
        yield tree


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: map_leaves(function, item) for key, item in tree.items()}
    if isinstance(tree, list | tuple):
        return (list if isinstance(tree, list) else tuple)(map_leaves(function, item) for item in tree)
    return function(tree)


@dataclass(eq=False)
class Op:
    results: list[Any]  # of Definition
    _: KW_ONLY
    location: Location | None = None

    # The fields whose leaves are this operation's operands.
    operand_fields: ClassVar[tuple[str, ...]] = ()

    @property
    def result(self) -> Value:
        return self.results[0]

    @property
    def tensors(self) -> list[Value]:
        return [result for result in self.results if isinstance(result, Value)]

    @property
    def blocks(self) -> tuple[Block, ...]:
        return ()

    @property
    def own_sizes(self) -> tuple[Size, ...]:
        return ()

    @property
    def has_effects(self) -> bool:
        return any(op.has_effects for block in self.blocks for op in block.ops)

    @property
    def operands(self) -> list[Operand]:
        found = leaves([getattr(self, name) for name in self.operand_fields])
        return [leaf for leaf in found if isinstance(leaf, Value | Expr)]

    @property
    def expressions(self) -> list[Expr]:
        return [operand for operand in self.operands if isinstance(operand, Expr)]

    def replace_operands(self, function: Callable[[Any], Any], kind: type | Any = Expr) -> None:
        for name in self.operand_fields:
            new = map_leaves(
                lambda leaf: function(leaf) if isinstance(leaf, kind) else leaf, getattr(self, name)
            )
            setattr(self, name, new)


@dataclass(eq=False)
class Kernel(Op):
    """An operation that becomes a loop nest over `vars`."""

    @property
    def vars(self) -> tuple[Var, ...]:
        raise NotImplementedError

    @property
    def own_sizes(self) -> tuple[Size, ...]:
        return tuple(var.extent for var in self.vars)


@dataclass(eq=False)
class Map(Kernel):
    """Each result's element at `indices_of(shape)` is its body. Shorter results use the outer loops."""

    bodies: list[Expr]
    operand_fields = ("bodies",)

    @property
    def vars(self) -> tuple[Var, ...]:
        return max((vars_of(result.shape) for result in self.results), key=len)


@dataclass(eq=False)
class Scan(Kernel):
    """The running combination of `body` along the variable `along`, each element included."""

    combine: str
    along: Var
    body: Expr
    operand_fields = ("body",)

    @property
    def vars(self) -> tuple[Var, ...]:
        return vars_of(self.result.shape)


@dataclass(eq=False)
class Scatter(Kernel):
    """`base`, after writing or combining `update` at `indices`, in order, wherever `where` holds.

    Nothing else reads `base`, so the result takes its memory.
    """

    base: Value
    domain: tuple[Var, ...]
    indices: tuple[Expr, ...]
    update: Expr
    where: Expr
    combine: str | None
    unique: bool  # no two points of the domain write one element
    operand_fields = ("base", "indices", "update", "where")

    @property
    def vars(self) -> tuple[Var, ...]:
        return self.domain


@dataclass(eq=False)
class Filter(Kernel):
    """The values of `var` that satisfy `predicate`, in order, and their count."""

    var: Var
    predicate: Expr
    operand_fields = ("predicate",)

    @property
    def count(self) -> Symbol:
        return self.results[1]

    @property
    def vars(self) -> tuple[Var, ...]:
        return (self.var,)


@dataclass(eq=False)
class Empty(Op):
    """A tensor whose elements are all written later, or never read."""


@dataclass(eq=False)
class Extend(Op):
    """`base`, followed by more elements that are all written later. It grows in its outermost dimension.

    Nothing else reads `base`, so the result takes its memory if that has room, and leaves room if it has not.
    """

    base: Value
    operand_fields = ("base",)


@dataclass(eq=False)
class View(Op):
    """The memory of `source` from element `start` on, seen with the result's strides."""

    source: Value
    start: Size
    operand_fields = ("source",)

    @property
    def own_sizes(self) -> tuple[Size, ...]:
        return (self.start,)


@dataclass(eq=False)
class Call(Op):
    """A routine of `library.ROUTINES`, which fills its results."""

    routine: str
    arguments: dict[str, Any]
    operand_fields = ("arguments",)

    @property
    def description(self) -> Routine:
        return ROUTINES[self.routine]

    @property
    def has_effects(self) -> bool:
        return self.description.draws or self.description.is_impure


@dataclass(eq=False)
class Fallback(Op):
    """An operator that runs in ATen. Its results are dense tensors; numbers come back as 0-d ones.

    Symbols among the results are the tensors' dimensions that only running it reveals.
    """

    target: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    reason: str
    impure: bool
    operand_fields = ("args", "kwargs")

    @property
    def has_effects(self) -> bool:
        return self.impure


@dataclass(eq=False)
class Define(Op):
    """Computes an integer on the host, for use in sizes."""

    value: Expr
    operand_fields = ("value",)


@dataclass(eq=False)
class Check(Op):
    """Fails unless `condition` holds, showing the integers `shown` in the message."""

    condition: Expr
    failure: Failure
    shown: tuple[Expr, ...]
    operand_fields = ("condition", "shown")

    @property
    def has_effects(self) -> bool:
        return True


@dataclass(eq=False)
class Store(Op):
    """Overwrites an input of the program. Stores come last."""

    target: Value
    source: Value
    operand_fields = ("target", "source")

    @property
    def has_effects(self) -> bool:
        return True


@dataclass(eq=False)
class Yield(Op):
    """Ends a block. A program may also return None and other constants."""

    values: list[Any]
    operand_fields = ("values",)

    @property
    def has_effects(self) -> bool:
        return False


@dataclass(eq=False)
class Block:
    params: list[Any] = field(default_factory=list)  # of Definition
    ops: list[Op] = field(default_factory=list)

    @property
    def yielded(self) -> list[Any]:
        last = self.ops[-1]
        assert isinstance(last, Yield)
        return last.values


@dataclass(eq=False)
class If(Op):
    """The results are what the chosen block yields: tensors of its own, and integers."""

    condition: Expr
    then: Block
    otherwise: Block
    # Tensors from outside that nothing reads afterwards. Whichever block runs owns their memory.
    taken: list[Value] = field(default_factory=list)
    operand_fields = ("condition", "taken")

    @property
    def blocks(self) -> tuple[Block, ...]:
        return (self.then, self.otherwise)


@dataclass(eq=False)
class Loop(Op):
    """Runs `body` while a condition holds: `condition` at first, then the last value that it yields.

    The other yielded values are the next parameters. The loop consumes its initial tensors.
    """

    condition: Expr
    initial: list[Operand]
    body: Block
    operand_fields = ("condition", "initial")

    @property
    def blocks(self) -> tuple[Block, ...]:
        return (self.body,)


@dataclass(eq=False)
class Allocate(Op):
    """Added by memory planning, like `Free`."""

    storage: Storage

    @property
    def own_sizes(self) -> tuple[Size, ...]:
        return self.storage.first.shape


@dataclass(eq=False)
class Free(Op):
    storage: Storage


@dataclass(eq=False)
class Program:
    """A block whose parameters are the arguments: tensors, integers, and None for unused ones.

    A symbol that is not a parameter is defined by the first input size or stride that equals it.
    """

    body: Block
    # The tensors that the graph holds, which follow the caller's arguments.
    constants: list[Any] = field(default_factory=list)
    # Counts that fusion removed, kept so that they can be explained.
    fused_sizes: list[Symbol] = field(default_factory=list)


def all_blocks(block: Block) -> Iterator[Block]:
    yield block
    for op in block.ops:
        for inner in op.blocks:
            yield from all_blocks(inner)


def all_ops(block: Block) -> Iterator[Op]:
    for op in block.ops:
        yield op
        for inner in op.blocks:
            yield from all_ops(inner)


def _with_nested(op: Op) -> list[Op]:
    return [op, *(inner for block in op.blocks for inner in all_ops(block))]


def own_tensors_read(op: Op) -> list[Value]:
    whole = [operand for operand in op.operands if isinstance(operand, Value)]
    return list(dict.fromkeys([*whole, *(load.value for load in expr.loads(op.expressions))]))


def tensors_read(op: Op) -> list[Value]:
    """Every tensor that `op` or an operation inside it reads."""
    return list(dict.fromkeys(value for each in _with_nested(op) for value in own_tensors_read(each)))


def layout_symbols(values: Sequence[Value]) -> set[Symbol]:
    layout = (size for value in values for size in (*value.shape, *(value.strides or ())))
    return {symbol for size in layout for symbol in size.free_symbols}


def own_symbols_read(op: Op) -> set[Symbol]:
    direct = {symbol for size in op.own_sizes for symbol in size.free_symbols}
    return (direct | expr.symbols(op.expressions) | layout_symbols(op.tensors)) - set(op.results)


def symbols_read(op: Op) -> set[Symbol]:
    """Every symbol that `op` or an operation inside it reads."""
    return set().union(*map(own_symbols_read, _with_nested(op)))


Place: TypeAlias = tuple[int, str, int]  # which tensor, "sizes" or "strides", which dimension


def _places(tensors: Sequence[Any]) -> dict[Symbol, Place]:
    found: dict[Symbol, Place] = {}
    for kind, attribute in (("sizes", "shape"), ("strides", "strides")):
        for position, tensor in enumerate(tensors):
            for dim, size in enumerate(getattr(tensor, attribute) if isinstance(tensor, Value) else ()):
                if isinstance(size, Symbol):
                    found.setdefault(size, (position, kind, dim))
    return found


def input_symbols(program: Program) -> dict[Symbol, Place]:
    """Where the symbols of the inputs' layouts are read."""
    params = program.body.params
    return {symbol: place for symbol, place in _places(params).items() if symbol not in params}


def defined_symbols(program: Program) -> list[Symbol]:
    params = (param for block in all_blocks(program.body) for param in block.params)
    results = (result for op in all_ops(program.body) for result in op.results)
    return [each for each in (*input_symbols(program), *params, *results) if isinstance(each, Symbol)]


def fallback_symbols(op: Fallback) -> dict[Symbol, Place]:
    """Where the symbols that a fallback defines are read."""
    return {symbol: place for symbol, place in _places(op.tensors).items() if symbol in op.results}
