"""Prints a planned program as one C++ file: its kernels, and the host code that runs them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from latebind.codegen.cpp import kernels, syntax
from latebind.codegen.cpp.expressions import ExpressionPrinter
from latebind.codegen.cpp.routines import ROUTINES
from latebind.codegen.cpp.scopes import Scope
from latebind.codegen.nests import Nest
from latebind.lowering import fallbacks, ir, scalar, sizes
from latebind.lowering.errors import CompileError
from latebind.lowering.expr import Apply, Expr, indices_of, walk
from latebind.lowering.functions import FUNCTIONS
from latebind.lowering.passes.memory import storage_of
from latebind.lowering.passes.reductions import with_addresses
from latebind.lowering.printer import tensor_names
from latebind.lowering.sizes import Size, Symbol
from latebind.lowering.values import Storage, Value, dense_order, dense_strides

_MOST_DIMENSIONS = 16  # LB_MAX_RANK
_LINE_LENGTH = 108
# With more readers than this, listing a filter's rows once beats each reader listing them.
_MOST_LISTINGS = 3


@dataclass(frozen=True)
class CppProgram:
    source: str
    # For each input: "-" if it goes unused, "d" if only its data is read, "l" if its layout is too.
    input_needs: str
    # In the order that the host numbers them. The host passes each one its `operands`.
    fallbacks: list[ir.Fallback]
    # The function that each kernel became.
    kernel_names: dict[ir.Op, str]


def print_program(program: ir.Program) -> CppProgram:
    return _HostPrinter(program).print()


def _store_as_map(op: ir.Store) -> ir.Map:
    return ir.Map([op.target], [op.source[indices_of(op.source.shape)]], location=op.location)


class _HostPrinter:
    def __init__(self, program: ir.Program) -> None:
        self.program, self.names = program, tensor_names(program)
        self.ops = list(ir.all_ops(program.body))
        self.nests = {op: kernels.cpu_nest(op) for op in self.ops if isinstance(op, ir.Kernel)}
        self.unlisted = self._unlisted_filters()
        self.expressions = ExpressionPrinter(self)
        self.scope = Scope()
        self.headers = {"loops.h", "program.h"}
        self.functions: dict[str, tuple[str, list[str]]] = {}  # by text: the name, and the source lines
        self.kernel_names: dict[ir.Op, str] = {}
        self.fallbacks: list[ir.Fallback] = []
        self.slots: dict[Storage | Value, int] = {}
        self.weight_caches = 0
        # Memory whose tensor, as the host knows it, may have another shape than the value that names it.
        self.reshaped = {
            storage_of(v)
            for op in self.ops
            for b in op.blocks
            for v in (*op.results, *b.params)
            if isinstance(v, Value)
        }

    def _unlisted_filters(self) -> dict[ir.Op, Value]:
        """The kernels that get a filter's rows a block at a time. If one of its readers does, all do."""
        found: dict[ir.Op, Value] = {}
        readers: dict[Value, list[ir.Op]] = {op.result: [] for op in self.ops if isinstance(op, ir.Filter)}
        for op in self.ops:
            for value in ir.own_tensors_read(op):
                readers.get(value, []).append(op)
        for rows, ops in readers.items():
            if len(ops) <= _MOST_LISTINGS and all(
                op in self.nests and kernels.loops_over_rows(self.nests[op], rows) for op in ops
            ):
                found.update(dict.fromkeys(ops, rows))
        return found

    # Names and operands

    def pointer(self, value: Value) -> str:
        return self.names[value]

    def symbol(self, symbol: Symbol) -> str:
        return symbol.name

    def slot(self, owner: Storage | Value) -> int:
        return self.slots.setdefault(owner, len(self.slots))

    def number(self, number: Any) -> str:
        if isinstance(number, Size | int) and not isinstance(number, bool):
            return self.expressions.size(sizes.size(number))
        self.scope.values.clear()  # Memory may have changed since the last statement.
        return self.expressions.value(with_addresses(scalar.lift(number)), self.scope)

    def numbers(self, numbers: Sequence[Any]) -> str:
        return syntax.braced(map(self.number, numbers))

    def view(self, value: Value) -> str:
        return syntax.braced(
            [self.pointer(value), self.numbers(value.shape), self.numbers(value.strides or ())]
        )

    def weight_cache(self, frozen: bool) -> str:
        self.weight_caches += frozen
        return f"&instance.weights[{self.weight_caches - 1}]" if frozen else "nullptr"

    def layout(self, value: Value) -> list[str]:
        """The sizes and strides that the host sees, in which an empty dimension counts as 1, as in PyTorch."""
        if value.rank > _MOST_DIMENSIONS:
            raise CompileError(
                f"latebind takes tensors of up to {_MOST_DIMENSIONS} dimensions, not {value.rank}."
            )
        strides = value.strides or ()
        order = dense_order(value.shape, strides)
        if order is not None and dense_strides(value.shape, order) == strides:
            strides = dense_strides([sizes.maximum(extent, 1) for extent in value.shape], order)
        return [self.numbers(value.shape), self.numbers(strides)]

    # Statements

    def line(self, text: str) -> None:
        self.scope.lines.append(text)

    def call(self, function: str, arguments: Sequence[Any]) -> None:
        self.scope.lines += _wrapped(function, [str(argument) for argument in arguments], ";")

    def bind(self, value: Value, method: str, *arguments: Any) -> None:
        """Declares the pointer of a tensor from a method of `Memory`."""
        element = syntax.element_type(value.dtype)
        self.call(f"{element}* const {self.pointer(value)} = memory.{method}<{element}>", arguments)

    def point_into_storage(self, value: Value) -> None:
        element, storage = syntax.element_type(value.dtype), storage_of(value)
        offset = "" if value.offset == 0 else f" + ({self.number(value.offset)})"
        self.line(
            f"{element}* const {self.pointer(value)} = memory.at<{element}>({self.slot(storage)}){offset};"
        )

    def describe(self, place: str, item: ir.Operand) -> None:
        if isinstance(item, Expr):
            number = scalar.cast(item, torch.float64 if item.dtype.is_floating_point else torch.int64)
            dtype = torch.bool if item.dtype == torch.bool else number.dtype
            self.line(f"{place} = number({syntax.dtype_code(dtype)}, {self.number(number)});")
            return
        storage = storage_of(item)
        first = storage.first
        is_whole = (item.dtype, item.shape, item.strides, item.offset) == (
            first.dtype,
            first.shape,
            first.strides,
            0,
        )
        offset = -1 if is_whole and storage not in self.reshaped else self.number(item.offset)
        arguments = [
            self.slot(storage),
            self.pointer(item),
            syntax.dtype_code(item.dtype),
            *self.layout(item),
            offset,
        ]
        self.call("memory.describe", [place, *arguments])

    def read_layouts(self, tensors: str, symbols: dict[Symbol, ir.Place]) -> None:
        for symbol, (position, kind, dim) in symbols.items():
            self.line(f"const i64 {symbol.name} = {tensors}[{position}].{kind}[{dim}];")

    def expect_layout(self, place: str, value: Value, what: str) -> None:
        self.call(
            "expect_layout",
            [place, self.numbers(value.shape), self.numbers(value.strides or ()), syntax.string(what)],
        )

    # The program

    def print(self) -> CppProgram:
        needs = self.inputs()
        self.block(self.program.body)
        outputs = self.program.body.ops[-1].operands
        for position, output in enumerate(outputs):
            self.describe(f"outputs[{position}]", output)
        costly = (e for op in self.ops for e in walk(op.expressions) if isinstance(e, Apply))
        if any(FUNCTIONS[expr.function].cost > 4 for expr in costly):
            self.headers.add("math.h")
        caches = f" WeightCache weights[{self.weight_caches}]; " if self.weight_caches else ""
        lines = [f'#include "latebind/{header}"' for header in sorted(self.headers)]
        lines += ["", "namespace lb {", "namespace {", ""]
        for text, (name, locations) in self.functions.items():
            lines += [*map(syntax.comment, locations), text.replace("KERNEL", name, 1), ""]
        lines += [
            f"struct Instance {{{caches}}};",
            "",
            "void run(Instance& instance, lb_host* host, const lb_value* inputs, lb_value* outputs) {",
            f"  Memory::Slot slots[{max(len(self.slots), 1)}] = {{}};",
            f"  Memory memory(host, slots, {len(self.slots)});",
            *(f"  {line}" for line in self.scope.lines),
            "}",
            "",
            "}  // namespace",
            "}  // namespace lb",
            "",
            'extern "C" __attribute__((visibility("default"))) const lb_program latebind_program =',
            f"    lb::program<lb::Instance, lb::run>({len(needs)}, {len(outputs)});",
        ]
        return CppProgram("\n".join(lines) + "\n", needs, self.fallbacks, self.kernel_names)

    def inputs(self) -> str:
        params = self.program.body.params
        read = {value for op in self.ops for value in ir.own_tensors_read(op)}
        self.read_layouts("inputs", ir.input_symbols(self.program))
        for position, param in enumerate(params):
            if isinstance(param, Symbol):
                self.line(f"const i64 {param.name} = inputs[{position}].integer;")
        needs = ""
        for position, param in enumerate(params):
            if not isinstance(param, Value):
                needs += "-" if param is None else "d"
                continue
            # Static sizes and strides are guarded by the caller.
            is_dynamic = bool(ir.layout_symbols([param]))
            needs += "l" if is_dynamic else "d" if param in read else "-"
            if param in read:
                self.bind(param, "borrow", self.slot(storage_of(param)), f"inputs[{position}]")
                if is_dynamic:
                    self.expect_layout(f"inputs[{position}]", param, f"input {position} of a compiled graph")
        return needs

    def block(self, block: ir.Block) -> None:
        location = None
        for op in block.ops[:-1]:
            if op.location not in (None, location):
                location = op.location
                self.line(syntax.comment(f"{location}: {location.code}"[:100]))
            self.op(op)

    def op(self, op: ir.Op) -> None:
        if isinstance(op, ir.Map | ir.Scan | ir.Scatter | ir.Empty | ir.View | ir.Call):
            for result in op.results:
                if storage_of(result).first is not result:
                    self.point_into_storage(result)
        match op:
            case ir.Allocate(storage=storage):
                first, slot = storage.first, self.slot(storage)
                if storage.escapes:
                    self.bind(first, "tensor", slot, syntax.dtype_code(first.dtype), *self.layout(first))
                else:
                    self.bind(first, "scratch", slot, self.numbers(first.shape))
            case ir.Free(storage=storage):
                self.line(f"memory.free({self.slot(storage)});  // {self.pointer(storage.first)}")
            case ir.Filter():
                self.filter(op)
            case ir.Kernel():
                self.launch(op, self.nests[op])
            case ir.Store(target=target, source=source) if source.storage is not target.storage:
                self.launch(op, kernels.cpu_nest(_store_as_map(op)))
            case ir.Call():
                routine = ROUTINES[op.routine]
                self.headers.add(routine.header)
                self.call(*routine.call(self, op, **op.arguments))
            case ir.Fallback():
                self.fallback(op)
            case ir.Define():
                self.line(f"const i64 {op.results[0].name} = {self.number(op.value)};")
            case ir.Check():
                shown = [f"(long long)({self.number(number)})" for number in op.shown]
                self.line(f"if (!({self.number(op.condition)}))")
                self.scope.lines += _wrapped(
                    "  fail", [syntax.failure_arguments(op.failure, len(shown)), *shown], ";"
                )
            case ir.If():
                self.conditional(op)
            case ir.Loop():
                self.loop(op)

    def launch(self, op: ir.Op, nest: Nest) -> None:
        if not nest.writes or (not isinstance(op, ir.Filter) and any(var.extent == 0 for var in nest.vars)):
            return
        parameters, body = kernels.print_kernel(nest, self.unlisted.get(op))
        header = _wrapped("__attribute__((noinline)) void KERNEL", parameters.declarations(), " {")
        text = "\n".join([*header, *(f"  {line}" for line in _reindented(body)), "}"])
        name, locations = self.functions.setdefault(
            text, (f"{type(nest.op).__name__.lower()}_{len(self.functions)}", [])
        )
        if op.location and str(op.location) not in locations:
            locations.append(str(op.location))
        self.kernel_names[op] = name
        selection = [] if parameters.selection is None else [f"{self.pointer(parameters.selection)}_kept"]
        self.call(
            name,
            [
                "host",
                *selection,
                *map(self.pointer, parameters.pointers),
                *map(self.symbol, parameters.symbols),
            ],
        )

    def filter(self, op: ir.Filter) -> None:
        self.headers.add("selection.h")
        rows, total = op.result, self.number(op.var.extent)
        kept, is_listed = f"{self.pointer(rows)}_kept", rows not in self.unlisted.values()
        bits = self.slot(rows if is_listed else storage_of(rows))
        self.call(
            f"const Selection {kept}",
            [f"memory.scratch<uint64_t>({bits}, {{Selection::words_for({total})}})", total],
        )
        self.launch(op, self.nests[op])
        self.line(f"const i64 {op.count.name} = {kept}.count();")
        if is_listed:
            self.op(ir.Allocate([], storage_of(rows)))
            self.line(f"{kept}.write_rows(host, {self.pointer(rows)});")
            self.line(f"memory.free({bits});")

    def fallback(self, op: ir.Fallback) -> None:
        number, operands = len(self.fallbacks), op.operands
        self.fallbacks.append(op)
        given, results = f"given{number}", f"results{number}"
        self.line(f"lb_value {given}[{max(len(operands), 1)}], {results}[{max(len(op.tensors), 1)}];")
        for position, operand in enumerate(operands):
            self.describe(f"{given}[{position}]", operand)
        self.call("run_fallback", ["host", number, given, len(operands), results, len(op.tensors)])
        self.read_layouts(results, ir.fallback_symbols(op))
        for position, result in enumerate(op.tensors):
            self.bind(result, "adopt", self.slot(storage_of(result)), f"{results}[{position}]")
            what = syntax.located(f"a result of {fallbacks.name(op.target)}", op.location)
            self.expect_layout(f"{results}[{position}]", result, what)

    # Regions

    def hand_on(self, receivers: Sequence[Any], items: Sequence[Any]) -> None:
        """Assigns all at once: an item may be, or be computed from, one of the receivers."""
        pairs = list(zip(receivers, items, strict=True))
        numbers = [(r.name, self.expressions.fresh("next"), i) for r, i in pairs if isinstance(r, Symbol)]
        for _, temporary, item in numbers:
            self.line(f"const i64 {temporary} = {self.number(item)};")
        self.scope.lines += [f"{name} = {temporary};" for name, temporary, _ in numbers]
        if tensors := [pair for pair in pairs if isinstance(pair[0], Value)]:
            slots = ([self.slot(storage_of(value)) for value in side] for side in zip(*tensors, strict=True))
            self.call("memory.move", [*map(syntax.braced, slots)])

    def declare_numbers(self, definitions: Sequence[Any]) -> None:
        self.scope.lines += [f"i64 {item.name};" for item in definitions if isinstance(item, Symbol)]

    def point_at(self, definitions: Sequence[Any]) -> None:
        for value in definitions:
            if isinstance(value, Value):
                self.point_into_storage(value)

    def conditional(self, op: ir.If) -> None:
        self.declare_numbers(op.results)
        outer, opening = self.scope, f"if ({self.number(op.condition)}) {{"
        for block in op.blocks:
            self.scope = Scope()
            self.block(block)
            self.hand_on(op.results, block.yielded)
            outer.add_block(opening, self.scope)
            opening = outer.lines.pop() + " else {"
        self.scope = outer
        self.line("}")
        self.point_at(op.results)

    def loop(self, op: ir.Loop) -> None:
        again, params = self.expressions.fresh("again"), op.body.params
        self.line(f"bool {again} = {self.number(op.condition)};")
        self.declare_numbers([*params, *op.results])
        self.hand_on(params, op.initial)
        outer, self.scope = self.scope, Scope()
        self.point_at(params)
        self.block(op.body)
        self.line(f"{again} = {self.number(op.body.yielded[-1])};")
        self.hand_on(params, op.body.yielded[:-1])
        outer.add_block(f"while ({again}) {{", self.scope)
        self.scope = outer
        self.hand_on(op.results, params)
        self.point_at(op.results)


def _wrapped(function: str, arguments: Sequence[str], ending: str) -> list[str]:
    lines = [f"{function}("]
    for number, argument in enumerate(arguments):
        piece = argument + ("," if number < len(arguments) - 1 else "")
        if len(lines[-1]) + len(piece) > _LINE_LENGTH:
            lines.append(f"    {piece}")
        else:
            lines[-1] += piece if number == 0 else f" {piece}"
    lines[-1] += f"){ending}"
    return lines


def _reindented(lines: Sequence[str]) -> list[str]:
    """Splits the statements that continue on a second line, keeping their indentation."""
    return [
        part if number == 0 else line[: len(line) - len(line.lstrip())] + part
        for line in lines
        for number, part in enumerate(line.split("\n"))
    ]
