"""The loop IR as text. A vector's type ends in `xN`, and `a[i if m]` reaches memory in the lanes of `m`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

from latebind.codegen.loops import host, statements, terms
from latebind.codegen.loops.statements import Kernel, Statement
from latebind.codegen.loops.terms import Accumulator, Buffer, Local, Memory, Method, Term
from latebind.codegen.loops.writer import Writer
from latebind.lowering.tensor_ir import dtypes, ir, sizes
from latebind.lowering.tensor_ir.expr import Expr
from latebind.lowering.tensor_ir.printer import INFIX, REDUCTIONS, operator_name
from latebind.lowering.tensor_ir.values import Storage, Value


@dataclass(frozen=True)
class PrintedProgram:
    """What the printer of any target returns."""

    source: str
    module: host.Module
    # The function that each launch calls.
    functions: dict[host.Launch, str]

    @property
    def fallbacks(self) -> list[ir.Fallback]:
        """In the order that the host numbers them. The host passes each one its `operands`."""
        return self.module.fallbacks

    @cached_property
    def kernel_names(self) -> dict[ir.Op, str]:
        """The function that each kernel became."""
        return {launch.op: name for launch, name in self.functions.items() if launch.op is not None}

    @cached_property
    def loop_ir(self) -> str:
        return module_text(self.module, self.functions)


def module_text(module: host.Module, functions: Mapping[host.Launch, str]) -> str:
    kernels = {name: launch.kernel for launch, name in functions.items()}
    writer = _HostText(module.names, functions)
    writer.nested("host:", module.body)
    texts = [*(kernel_text(kernel, name) for name, kernel in kernels.items()), "\n".join(writer.lines) + "\n"]
    return "\n".join(texts)


def kernel_text(kernel: Kernel, name: str) -> str:
    writer = _KernelText()
    parameters = ", ".join(map(writer.parameter, kernel.parameters))
    block = f", {writer.define(statements.BLOCK)} = {kernel.block}" if kernel.block else ""
    writer.nested(f"kernel {name}({parameters}){block}:", kernel.body)
    return "\n".join(writer.lines) + "\n"


def _type(dtype: terms.DType, is_vector: bool = False) -> str:
    name = dtype.value if isinstance(dtype, terms.IndexType) else dtypes.name(dtype)
    return f"{name}xN" if is_vector else name


class _KernelText(Writer):
    indent, longest_inline = "  ", 48
    size_functions = ("floor_div", "min", "max")

    def parameter(self, parameter: Buffer | Local) -> str:
        if isinstance(parameter, Local) or parameter.memory is Memory.SELECTION:
            return self.define(parameter)
        return f"{self.define(parameter)}: {_type(parameter.dtype)}[]"

    def definition(self, local: Local, text: str) -> str:
        return f"{self.define(local)}: {_type(local.dtype, local.is_vector)} = {text}"

    def term(self, term: Term) -> str:
        match term:
            case Local():
                return self.names[term]
            case terms.Literal(value):
                return f"{value:.7g}" if isinstance(value, float) else str(value)
            case terms.Extent():
                return self.extent(term)
            case terms.Linear([(only, terms.ONE)], terms.ZERO):
                return self.term(only)
            case terms.Linear():
                return self.linear(term)
            case terms.Call(function, arguments) if function in INFIX:
                return f" {INFIX[function]} ".join(map(self.tight, arguments))
            case terms.Call(function, arguments):
                return f"{function}({self.listed(arguments)})"
            case terms.Cast(operand, target):
                return f"{_type(target)}({self.term(operand)})"
            case terms.Read():
                return self.place(term)
            case terms.Total(accumulator, column):
                return self.total(accumulator, column)
            case terms.Fold(combine, operand):
                return f"{REDUCTIONS[combine]}_lanes({self.term(operand)})"
            case terms.Prefix(combine, operand):
                return f"running_{REDUCTIONS[combine]}({self.term(operand)})"
            case terms.LaneNumber(lanes):
                return f"lane({self.term(lanes)})"
            case terms.Intrinsic(operation, arguments):
                return f"{operation.spelling}({self.listed(arguments)})" if arguments else operation.spelling
        raise TypeError(f"cannot print {type(term).__name__}")

    def place(self, access: terms.Read | statements.Store) -> str:
        stride = f" by {self.tight(access.stride)}" if access.stride else ""
        return f"{self.names[access.buffer]}[{self.term(access.position)}{stride}{self.masked(access.mask)}]"

    def masked(self, mask: Term | None) -> str:
        return "" if mask is None or mask is terms.ALL_LANES else f" if {self.term(mask)}"

    def total(self, accumulator: Accumulator, column: Term | None) -> str:
        return f"{self.names[accumulator]}[{self.term(column)}]" if column else self.names[accumulator]

    def span(self, start: Term, stop: Term) -> str:
        return f"{self.tight(start)}..{self.tight(stop)}"

    def allocation(self, buffer: Buffer) -> str:
        length = self.listed([buffer.length])
        return f"{self.define(buffer)}: {buffer.memory.value} {_type(buffer.dtype)}[{length}]"

    def start(self, start: statements.Start) -> str:
        accumulator = start.accumulator
        method = "" if accumulator.method is Method.PLAIN else f"{accumulator.method.value} "
        lanes = _type(accumulator.dtype, accumulator.is_vector)
        if accumulator.tile:
            lanes = "x".join([_type(accumulator.dtype), *map(self.term, accumulator.tile)])
        text = f"{self.define(accumulator)}: {method}{REDUCTIONS[accumulator.combine]} of {lanes}"
        if start.columns:
            text += f" for each of {self.span(*start.columns)}, at most {accumulator.columns}"
        return f"{text} from {self.term(start.initial)}" if start.initial else text

    def statement(self, statement: Statement) -> None:
        match statement:
            case statements.OwnedLoop(body, index, ahead, start, stop, owned, find_row):
                steps = f"{self.define(index)}, {self.define(ahead)} in {self.span(start, stop)}"
                self.nested(f"for {steps} whose row is in {self.span(*owned)}:", find_row)
                self.nested("do:", body)
            case statements.ParallelLoop(body, begin, end, partition, work, scratch):
                threads = f"threads for work {self.term(work)}" if work else "one thread"
                piece = f"{self.define(begin)}..{self.define(end)}"
                self.line(f"parallel {piece} in {self.partition(partition)}, {threads}:")
                self.line(*(self.indent + self.allocation(buffer) for buffer in scratch))
                self.indented(body)
            case statements.Loop(body):
                self.nested(f"{self.loop(statement)}:", body)
            case statements.If(condition, body, otherwise):
                self.nested(f"if {self.term(condition)}:", body)
                if otherwise is not None:
                    self.nested("else:", otherwise)
            case statements.IfAnyLane(mask, condition, body):
                self.nested(f"if any {self.define(mask)} = {self.term(condition)}:", body)
            case _:
                self.line(self.simple(statement))

    def partition(self, partition: statements.Partition) -> str:
        match partition:
            case statements.Pieces(count, alignment):
                aligned = "" if alignment is terms.ONE else f" aligned to {self.term(alignment)}"
                return f"pieces of {self.tight(count)}{aligned}"
            case statements.Shares(count):
                return f"shares of {self.tight(count)}"
            case statements.Segments(offsets, count, width):
                return f"{self.tight(count)} segments of {self.names[offsets]} by {self.tight(width)}"
            case statements.SelectionBlocks(selection):
                return f"blocks of {self.names[selection]}"

    def loop(self, loop: statements.Loop) -> str:
        match loop:
            case statements.SerialLoop(_, index, start, stop, step):
                by = "" if step == 1 else f" by {step}"
                return f"for {self.define(index)} in {self.span(start, stop)}{by}"
            case statements.VectorLoop(_, index, mask, start, stop):
                return f"vector {self.define(index)}, {self.define(mask)} in {self.span(start, stop)}"
            case statements.RowLoop(_, row, first, last, start, stop, width):
                part = f"{self.define(row)}, {self.define(first)}..{self.define(last)}"
                return f"for row {part} in {self.span(start, stop)} by {self.tight(width)}"
            case statements.KeptRowsLoop(_, first, last, rows, selection, start, stop):
                run = f"{self.define(rows)}[{self.define(first)}..{self.define(last)}]"
                return f"for kept {run} in {self.span(start, stop)} of {self.names[selection]}"
            case statements.TileLoop(_, lanes, Local() as first, (start, stop, stride)):
                steps = f"{self.define(first)} in {self.span(start, stop)} by {self.tight(stride)}"
                return f"tiles of {self.term(lanes)} for {steps}"
            case statements.TileLoop(_, lanes):
                return f"one tile of {self.term(lanes)}"
        raise TypeError(f"cannot print {type(loop).__name__}")

    def simple(self, statement: Statement) -> str:
        match statement:
            case statements.Variable(local, initial):
                return f"var {self.definition(local, self.term(initial or terms.ZERO))}"
            case statements.Assign(local, value):
                return f"{self.names[local]} = {self.term(value)}"
            case statements.Allocate(buffer):
                return self.allocation(buffer)
            case statements.Store(value=value, atomic=None):
                return f"{self.place(statement)} = {self.term(value)}"
            case statements.Store(value=value, atomic=atomic):
                return f"atomic {atomic} {self.place(statement)}, {self.term(value)}"
            case statements.Compress(buffer, position, value, mask):
                kept = f"{self.term(value)}{self.masked(mask)}"
                return f"compress {self.names[buffer]}[{self.term(position)}..] = {kept}"
            case statements.Mark(selection, position, keep, is_aligned):
                verb = "mark" if is_aligned else "mark unaligned"
                return f"{verb} {self.names[selection]}[{self.term(position)}] = {self.term(keep)}"
            case statements.Prefetch(buffer, start, length):
                return f"prefetch {self.tight(length)} from {self.names[buffer]}[{self.term(start)}]"
            case statements.Start():
                return self.start(statement)
            case statements.Accumulate(accumulator, value, mask, column):
                return f"{self.total(accumulator, column)} <- {self.term(value)}{self.masked(mask)}"
            case statements.EndRow(accumulator):
                return f"end row of {self.names[accumulator]}"
            case statements.Fail(when, failure):
                return f"fail {failure.error.__name__} if {self.term(when)}"
            case statements.CheckIndex(local, position, size, wraps, _, mask, is_valid):
                function = "wrapped_index" if wraps else "checked_index"
                text = self.definition(
                    local, f"{function}({self.listed([position, size])}){self.masked(mask)}"
                )
                return f"{text}, where {self.define(is_valid)}" if is_valid else text
            case statements.ReturnIf(conditions):
                return f"return if {' or '.join(map(self.term, conditions))}"
            case statements.Yield(value):
                return f"yield {self.term(value)}"
        raise TypeError(f"cannot print {type(statement).__name__}")


class _HostText(_KernelText):
    def __init__(self, tensor_names: Mapping[Value, str], functions: Mapping[host.Launch, str]) -> None:
        super().__init__()
        self.tensor_names, self.functions = tensor_names, functions

    def item(self, item: object) -> str:
        match item:
            case Value():
                return self.tensor_names[item]
            case Storage(first) | host.Window(first):
                return self.tensor_names[first]
            case Term():
                return self.term(item)
            case Buffer(name):
                return name
        return "_" if item is None else sizes.to_text(item)

    def items(self, items: Iterable[object]) -> str:
        return ", ".join(map(self.item, items))

    def term(self, term: Term) -> str:
        match term:
            case host.Capacity(size, bound):
                return f"capacity({self.items([size, bound])})"
            case host.HeldBy(storage):
                return f"{self.item(storage)}[]"
            case host.LengthOf(storage):
                return f"length({self.item(storage)})"
            case host.PartCount():
                return "parts"
            case host.PartLength():
                return "part_length"
            case host.Stamp():
                return "stamp"
        return super().term(term)

    def statement(self, statement: Statement) -> None:
        match statement:
            case host.SourceLine() | host.Declare(flag=None):
                pass
            case host.Declare(flag=Local() as flag):
                self.define(flag)
            case host.While(flag, body):
                self.nested(f"while {self.names[flag]}:", body)
            case host.SideBySide(body):
                self.nested("side by side:", body)
            case _:
                super().statement(statement)

    def simple(self, statement: Statement) -> str:
        match statement:
            case host.Inputs(params):
                return f"inputs {self.items(params)}".strip()
            case host.Outputs(operands):
                return f"return {self.items(operands)}".strip()
            case host.NewTensor(host.Window(value)):
                return f"{self.item(value)}: tensor {_type(value.dtype)}[{self.items(value.shape)}]"
            case host.NewScratch(storage, shape):
                return f"{self.item(storage)}: scratch {_type(storage.first.dtype)}[{self.items(shape)}]"
            case host.Extend(storage, base, _, shape):
                return f"{self.item(storage)}: extend {self.item(base)} to [{self.items(shape)}]"
            case host.Release(storage):
                return f"free {self.item(storage)}"
            case host.PointInto(value, storage):
                return f"{self.item(value)} = {self.item(storage)} from {self.item(value.offset)}"
            case host.Define(symbol, value):
                return f"{symbol.name} = {self.term(value)}"
            case host.Check(condition):
                return f"check {self.term(condition)}"
            case host.HandOn():
                receivers, items = zip(*statement.pairs, strict=True)
                return f"{self.items(receivers)} = {self.items(items)}"
            case host.Launch(arguments=arguments, grid=grid):
                return (
                    f"{self.functions[statement]}({self.items(arguments)}){self.grid(grid) if grid else ''}"
                )
            case host.CallRoutine(op, numbers):
                passed = (numbers[item] if isinstance(item, Expr) else item for item in op.operands)
                return f"{self.items(op.results)} = {op.routine}({self.items(passed)})"
            case host.CallAten(op, _, given):
                return f"{self.items(op.results)} = fallback {operator_name(op.target)}({self.items(given)})"
            case host.NewSelection(rows, _, length):
                return f"{self.item(rows)}: selection[{self.term(length)}]"
            case host.CountKept(symbol, rows):
                return f"{symbol.name} = count({self.item(rows)})"
            case host.ListKept(rows):
                return f"list the kept rows in {self.item(rows)}"
            case host.Cut(length, block):
                return f"cut {self.tight(length)} into parts of whole blocks of {block}"
            case host.ListMarked(listed, _, _, slot):
                return f"list the marked rows in {self.item(listed)}, and count them in board[{slot}]"
            case host.MultiplyRows(out, left, right, _, slot):
                return (
                    f"{self.item(out)} = matmul({self.items([left, right])}) over the rows in board[{slot}]"
                )
            case host.ReadBoard(reason, slots, received):
                taken = [f"{symbol.name} = board[{slot}]" for symbol, slot in slots.items()]
                taken += [f"{self.define(local)} = board[{slot}]" for local, slot in received]
                return f"wait for {', '.join(taken)}  # {reason}"
        return super().simple(statement)

    def grid(self, grid: host.Grid) -> str:
        rows = f" over {self.tight(grid.rows)} rows" if grid.rows else " over the parts"
        return rows if grid.columns is None else f"{rows} and their columns"
