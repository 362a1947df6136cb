"""Turns copies into views where nobody could tell, which is how updates come to run in place.

Rules copy whatever is about to be overwritten, returned or handed to a region. That is always
right; this pass proves which of those copies are not needed.
"""

from __future__ import annotations

import enum
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from latebind.lowering.passes.dead_code import remove_dead_code
from latebind.lowering.passes.layouts import view_of
from latebind.lowering.tensor_ir import ir
from latebind.lowering.tensor_ir.expr import loads
from latebind.lowering.tensor_ir.values import Value, dense_order, dense_strides, same_strides


class _Need(enum.Enum):
    READ = enum.auto()
    OVERWRITE = enum.auto()  # by a scatter, an `Extend` or a loop
    KEEP = enum.auto()  # the block hands it on, as memory that nothing else shares
    STORE = enum.auto()  # it is read while inputs are being overwritten


@dataclass
class _Memory:
    """What is known of the memory that some tensors of a block share."""

    first: Value
    owned: bool
    last_read: int = -1
    overwritten: bool = False
    kept: bool = False
    stored_input: Value | None = None  # the mutated input whose memory this is


def elide_copies(program: ir.Program) -> None:
    _Elision(program.body, is_program=True).run()
    _forward_identical_views(program)


def _forward_identical_views(program: ir.Program) -> None:
    sources: dict[Value, Value] = {}
    for op in ir.all_ops(program.body):
        op.replace_operands(lambda value: sources.get(value, value), Value)
        if isinstance(op, ir.View) and op.start == 0:
            new, old = op.result, op.source
            if (new.dtype, new.shape, new.strides) == (old.dtype, old.shape, old.strides):
                sources[new] = old
    remove_dead_code(program)


class _Elision:
    def __init__(self, block: ir.Block, is_program: bool = False, offered: Sequence[Value] = ()) -> None:
        """`offered` are tensors from outside the block whose memory it may take."""
        self.block = block
        self.readers: dict[Value, list[int]] = {}
        for position, op in enumerate(block.ops):
            for value in ir.tensors_read(op):
                self.readers.setdefault(value, []).append(position)
        self.stored = {op.target for op in block.ops if isinstance(op, ir.Store)}
        self.memory: dict[Value, _Memory] = {}
        for param in (*block.params, *offered):
            if isinstance(param, Value):
                self.share(
                    param,
                    _Memory(param, not is_program, stored_input=param if param in self.stored else None),
                )

    def share(self, value: Value, memory: _Memory) -> None:
        self.memory[value] = memory
        for position in self.readers.get(value, ()):
            reader = self.block.ops[position]
            if isinstance(reader, ir.Fallback) or any(
                isinstance(op, ir.Fallback) for b in reader.blocks for op in ir.all_ops(b)
            ):
                memory.owned = False  # A fallback's result may be a view of it.
            if value not in self.stored or not isinstance(reader, ir.Store | ir.Yield):
                memory.last_read = max(memory.last_read, position)

    def memory_of(self, value: Value) -> _Memory:
        return self.memory.get(value) or _Memory(value, owned=False)

    def run(self) -> None:
        for position, op in enumerate(self.block.ops):
            if isinstance(op, ir.Map) and len(op.results) == 1:
                if (view := self.as_view(op)) is not None:
                    op = self.block.ops[position] = view
                elif dense_order(op.result.shape, op.result.strides or ()) is None:
                    op.result.strides = dense_strides(op.result.shape)  # It was given a view's, in vain.
            if isinstance(op, ir.If):
                self.run_sides(op, position)
            elif isinstance(op, ir.Loop):
                _Elision(op.body).run()
            if isinstance(op, ir.View):
                self.share(op.result, self.memory_of(op.source))
            elif isinstance(op, ir.Scatter):
                self.share(
                    op.result, _Memory(op.result, True, stored_input=self.memory_of(op.base).stored_input)
                )
            else:
                for result in op.tensors:
                    self.share(result, _Memory(result, not isinstance(op, ir.Fallback | ir.Filter)))

    def run_sides(self, branch: ir.If, position: int) -> None:
        """A side may update or hand on a tensor that dies with the branch, as when a loop carries it."""
        read = ir.tensors_read(branch)
        readers = Counter(id(self.memory[value]) for value in read if value in self.memory)
        offered = []
        for value in (each for each in read if each in self.memory):
            memory = self.memory[value]
            is_free = memory.owned and memory.stored_input is None and not (memory.overwritten or memory.kept)
            is_whole = (
                value.numel == memory.first.numel
                and dense_order(value.shape, value.strides or ()) is not None
            )
            if is_free and is_whole and memory.last_read <= position and readers[id(memory)] == 1:
                offered.append(value)
        sides = [_Elision(side, offered=offered) for side in branch.blocks]
        for side in sides:
            side.run()
        branch.taken = [x for x in offered if any(s.memory[x].overwritten or s.memory[x].kept for s in sides)]
        for value in branch.taken:
            self.memory[value].overwritten = True

    def need(self, value: Value) -> tuple[_Need, ir.Op | None]:
        for reader in (self.block.ops[position] for position in self.readers.get(value, ())):
            if value is getattr(reader, "base", None) or (
                isinstance(reader, ir.Loop) and value in reader.initial
            ):
                return _Need.OVERWRITE, reader
            if isinstance(reader, ir.Yield) and value in reader.values:
                return _Need.KEEP, reader
            if isinstance(reader, ir.View) and (through := self.need(reader.result))[0] is not _Need.READ:
                return through
            if isinstance(reader, ir.Store | ir.Yield):
                return _Need.STORE, reader
        return _Need.READ, None

    def as_view(self, op: ir.Map) -> ir.View | None:
        result = op.result
        found = view_of(result, op.bodies[0])
        if found is None or not same_strides(result.shape, found[0], result.strides or ()):
            return None
        source, start = loads(op.bodies)[0].value, found[1]
        memory, (need, reader) = self.memory_of(source), self.need(result)
        is_whole = (
            start == 0
            and result.numel == memory.first.numel
            and dense_order(result.shape, found[0]) is not None
        )
        if memory.overwritten:
            return None
        if need is _Need.STORE and memory.stored_input is not None:
            target = reader.target if isinstance(reader, ir.Store) else None
            if not (
                target is memory.stored_input
                and is_whole
                and same_strides(result.shape, found[0], target.strides or ())
            ):
                return None
        elif need is _Need.KEEP:
            if not (is_whole and memory.owned) or memory.kept or memory.stored_input is not None:
                return None
            memory.kept = True
        elif need is _Need.OVERWRITE and reader is not None:
            may = (
                memory.owned
                if memory.stored_input is None
                else self.ends_in_store(result, memory.stored_input)
            )
            if not (is_whole and may and memory.last_read < self.block.ops.index(reader)):
                return None
            memory.overwritten = True
        return ir.View([result], source, start, location=op.location)

    def ends_in_store(self, value: Value, target: Value) -> bool:
        """Whether `value` goes, by scatters and plain copies, to be stored into `target`."""
        for reader in (self.block.ops[position] for position in self.readers.get(value, ())):
            if isinstance(reader, ir.Store):
                return reader.target is target
            copies = (
                isinstance(reader, ir.Map)
                and len(reader.results) == 1
                and view_of(reader.result, reader.bodies[0])
            )
            if (copies or value is getattr(reader, "base", None)) and self.ends_in_store(
                reader.result, target
            ):
                return True
        return False
