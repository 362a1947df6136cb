"""The statements that host code is made of: numbers, pointers into memory, and calls."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from latebind.codegen.cpp import syntax
from latebind.codegen.cpp.expressions import ExpressionPrinter
from latebind.codegen.cpp.scopes import Scope
from latebind.lowering import ir, scalar, sizes
from latebind.lowering.errors import CompileError
from latebind.lowering.expr import Expr
from latebind.lowering.passes.memory import storage_of
from latebind.lowering.passes.reductions import with_addresses
from latebind.lowering.printer import tensor_names
from latebind.lowering.sizes import Size, Symbol
from latebind.lowering.values import Storage, Value, dense_order, dense_strides

_MOST_DIMENSIONS = 16  # LB_MAX_RANK


def _form(value: Value) -> tuple[object, ...]:
    return value.dtype, value.shape, value.strides


class HostWriter:
    """Appends to `scope`, and numbers the memory slots and weight caches that the statements use."""

    def __init__(self, program: ir.Program) -> None:
        self.names, self.ops = tensor_names(program), list(ir.all_ops(program.body))
        self.expressions, self.scope = ExpressionPrinter(self), Scope()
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

    # Names and operands

    def pointer(self, value: Value) -> str:
        return self.names[value]

    def symbol(self, symbol: Symbol) -> str:
        return syntax.variable(symbol.name)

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
        """The sizes and strides that the host sees. As in PyTorch, an empty dimension strides like 1."""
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
        self.scope.lines += syntax.wrapped_call(function, [str(argument) for argument in arguments], ";")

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
        is_whole = item.offset == 0 and _form(item) == _form(first)
        offset = "Memory::kWhole" if is_whole and storage not in self.reshaped else self.number(item.offset)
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
            self.line(f"const i64 {self.symbol(symbol)} = {tensors}[{position}].{kind}[{dim}];")

    def expect_layout(self, place: str, value: Value, what: str) -> None:
        self.call(
            "expect_layout",
            [place, self.numbers(value.shape), self.numbers(value.strides or ()), syntax.string(what)],
        )
