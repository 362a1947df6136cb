"""Prints a kernel as a C++ function, over the loops and accumulators of `loops.h`."""

from __future__ import annotations

from dataclasses import dataclass, field

from latebind.codegen.cpp import syntax
from latebind.codegen.cpp.statements import CppWriter, type_of
from latebind.codegen.loops import statements
from latebind.codegen.loops.statements import Kernel, Statement
from latebind.codegen.loops.terms import Accumulator, Buffer, Local, Memory, Method

_ACCUMULATORS = {"add": "Sum", "mul": "Product", "maximum": "Maximum", "minimum": "Minimum"}
_SUMS = {Method.CASCADED: "LongSum", Method.INTERLEAVED: "InterleavedSum"}


@dataclass(frozen=True)
class KernelText:
    """Equal for kernels that can share a function."""

    parameters: tuple[str, ...]
    body: tuple[str, ...]


@dataclass
class KernelFunction:
    name: str
    text: KernelText
    locations: list[str] = field(default_factory=list)

    @property
    def signature(self) -> str:
        opening = f"__attribute__((noinline)) void {self.name}"
        return "\n".join(syntax.wrapped_call(opening, self.text.parameters, ""))

    def definition(self) -> list[str]:
        body = (f"  {line}" for line in self.text.body)
        return [*map(syntax.comment, self.locations), f"{self.signature} {{", *body, "}"]


def print_kernel(kernel: Kernel, headers: set[str]) -> KernelText:
    """Adds the headers that it needs."""
    writer = _KernelWriter(headers)
    parameters = ("lb_host* host", *map(writer.parameter, kernel.parameters))
    writer.block(kernel.body)
    return KernelText(parameters, tuple(writer.lines))


def _accumulator_type(accumulator: Accumulator) -> str:
    if accumulator.method is Method.COUNTING:
        return "Count"
    one = f"{_SUMS.get(accumulator.method) or _ACCUMULATORS[accumulator.combine]}<{type_of(accumulator)}>"
    return one if accumulator.columns is None else f"Columns<{one}, {accumulator.columns}>"


class _KernelWriter(CppWriter):
    def parameter(self, parameter: Buffer | Local) -> str:
        name = self.define(parameter)
        if isinstance(parameter, Local):
            return f"{type_of(parameter)} {name}"
        if parameter.memory is Memory.SELECTION:
            return f"Selection {name}"
        return f"{'' if parameter.is_written else 'const '}{syntax.element_type(parameter.dtype)}* {name}"

    def statement(self, statement: Statement) -> None:
        match statement:
            case statements.Loop():
                self._loop(statement)
            case statements.IfAnyLane(mask, condition, body):
                lanes = self.define(mask)
                self.nested(f"if (const Mask {lanes} = {self.term(condition)}; any({lanes})) {{", body, "}")
            case statements.Start(accumulator, None, columns):
                arguments = f"({self.listed(columns)})" if columns else ""
                self.line(f"{_accumulator_type(accumulator)} {self.define(accumulator)}{arguments};")
            case statements.Accumulate(accumulator, value, mask, column):
                self.line(f"{self.names[accumulator]}.add({self.listed([column, value, mask])});")
            case statements.EndRow(accumulator):
                self.line(f"{self.names[accumulator]}.end_row();")
            case statements.Allocate(Buffer(memory=Memory.STACK) as buffer):
                self.line(
                    f"{syntax.element_type(buffer.dtype)} {self.define(buffer)}[{self._padded(buffer)}];"
                )
            case statements.Allocate(buffer):
                self._scratch(buffer, self.define(buffer), self._padded(buffer))
            case statements.Compress(buffer, position, value, mask):
                self.headers.add("simd/compress.h")
                self.line(
                    f"store_compressed({self.address(buffer, position)}, {self.listed([value, mask])});"
                )
            case statements.Mark(selection, position, keep, is_aligned):
                method = "mark" if is_aligned else "mark_unaligned"
                self.line(f"{self.names[selection]}.{method}({self.listed([position, keep])});")
            case statements.Prefetch(buffer, start, length):
                self.line(f"prefetch({self.names[buffer]}, {self.listed([start, length])});")
            case statements.ReturnIf(conditions):
                self.line(f"if ({' || '.join(map(self.term, conditions))}) return;")
            case statements.Yield(value):
                self.line(f"return {self.term(value)};")
            case _:
                super().statement(statement)

    def _padded(self, buffer: Buffer) -> str:
        return f"padded({self.listed([buffer.length])})"

    def _scratch(self, buffer: Buffer, pointer: str, length: str) -> None:
        element, memory = syntax.element_type(buffer.dtype), f"{self.names[buffer]}_memory"
        self.line(
            f"const Scratch<{element}> {memory}(host, {length});", f"{element}* const {pointer} = {memory};"
        )

    def _counters(self, *counters: Local) -> str:
        return ", ".join(f"i64 {self.define(counter)}" for counter in counters)

    def _loop(self, loop: statements.Loop) -> None:
        match loop:
            case statements.SerialLoop(body, index, start, stop, step):
                name = self.define(index)
                advance = f"++{name}" if step == 1 else f"{name} += {step}"
                head = f"i64 {name} = {self.term(start)}; {name} < {self.term(stop)}; {advance}"
                self.nested(f"for ({head}) {{", body, "}")
            case statements.VectorLoop(body, index, mask, start, stop):
                head = _lambda(f"{self._counters(index)}, auto {self.define(mask)}")
                self.nested(f"for_lanes({self.listed([start, stop])}, {head}", body, "});")
            case statements.RowLoop(body, row, first, last, start, stop, width):
                head = _lambda(self._counters(row, first, last))
                self.nested(f"for_rows({self.listed([start, stop, width])}, {head}", body, "});")
            case statements.KeptRowsLoop(body, first, last, rows, selection, start, stop):
                head = _lambda(f"{self._counters(first, last)}, const i64* {self.define(rows)}")
                self.nested(
                    f"{self.names[selection]}.for_blocks({self.listed([start, stop])}, {head}", body, "});"
                )
            case statements.OwnedLoop(body, index, ahead, start, stop, owned, find_row):
                counter = self._counters(index)
                self.nested(f"for_owned({self.listed([start, stop, *owned])}, {_lambda(counter)}", find_row)
                self.nested(f"}}, {_lambda(f'{counter}, {self._counters(ahead)}')}", body, "});")
            case statements.ParallelLoop():
                self._parallel(loop)
            case _:
                super().statement(loop)

    def _parallel(self, loop: statements.ParallelLoop) -> None:
        self.line(f"const int threads = {f'threads_for(host, {self.term(loop.work)})' if loop.work else 1};")
        own_rows = []
        for buffer in loop.scratch:
            name, length = self.define(buffer), self._padded(buffer)
            self._scratch(buffer, f"{name}_all", f"threads * {length}")
            own_rows.append(f"{self.indent}auto* {name} = {name}_all + thread * {length};")
        piece = _lambda(f"{self._counters(loop.begin, loop.end)}, int thread", capture="=")
        self.line(f"{self._sharing(loop.partition)}, {piece}", *own_rows)
        self.indented(loop.body)
        self.line("});")

    def _sharing(self, partition: statements.Partition) -> str:
        """The call that hands out the pieces, up to its last argument."""
        match partition:
            case statements.Pieces(count, alignment):
                return f"parallel_range(host, threads, {self.listed([count, alignment])}"
            case statements.Shares(count):
                return f"parallel_shares(host, threads, {self.term(count)}"
            case statements.Segments(offsets, count, width):
                return (
                    f"parallel_segments(host, threads, {self.names[offsets]}, {self.listed([count, width])}"
                )
            case statements.SelectionBlocks(selection):
                return f"{self.names[selection]}.fill(host, threads"


def _lambda(parameters: str, capture: str = "&") -> str:
    return f"[{capture}]({parameters}) LB_LAMBDA {{"
