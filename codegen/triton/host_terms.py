"""Prints the numbers that the host computes itself, as Python."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import torch

from latebind.codegen.loops import host, terms
from latebind.codegen.loops.terms import Call, Local, Term
from latebind.codegen.loops.writer import Writer
from latebind.codegen.triton import syntax
from latebind.lowering.tensor_ir import sizes
from latebind.lowering.tensor_ir.expr import Failure
from latebind.lowering.tensor_ir.printer import INFIX
from latebind.lowering.tensor_ir.sizes import Size, Symbol
from latebind.lowering.tensor_ir.values import Storage, Value

_PYTHON_TYPES = {torch.bool: "bool", torch.int64: "int", torch.float64: "float"}


class PythonWriter(Writer):
    """Numbers the failures as it meets them."""

    indent, longest_inline = "    ", 0
    size_functions = ("numbers.floor_div", "min", "max")

    def __init__(self, tensor_names: Mapping[Value, str]) -> None:
        super().__init__()
        self.tensor_names = tensor_names
        self.failures: list[Failure] = []

    def memory(self, storage: Storage) -> str:
        return self.tensor_names[storage.first]

    def size(self, size: Size) -> str:
        return sizes.to_text(size, self.symbol, self.size_functions)

    def sizes(self, extents: Iterable[Size]) -> str:
        return syntax.as_tuple(map(self.size, extents))

    def failure_number(self, *failures: Failure) -> int:
        """The number of the first. The others follow it."""
        self.failures += failures
        return len(self.failures) - len(failures)

    def term(self, term: Term) -> str:
        match term:
            case Local():
                return self.names[term]
            case terms.Literal(value):
                return syntax.number(value)
            case terms.Extent(size):
                return self.size(size)
            case terms.Linear():
                return self.linear(term)
            case Call():
                return self._call(term)
            case terms.Cast(operand, torch.int64) if operand.dtype in (torch.float32, torch.float64):
                return f"numbers.to_integer({self.term(operand)})"
            case terms.Cast(operand, torch.dtype() as target):
                return f"{_PYTHON_TYPES[target]}({self.term(operand)})"
            case terms.Intrinsic(terms.Operation.BITCAST, [operand], torch.int64):
                return f"numbers.to_bits({self.term(operand)})"
            case host.HeldBy(storage):
                return f"numbers.held_by({self.memory(storage)})"
            case host.LengthOf(storage):
                return f"len({self.memory(storage)})"
            case host.PartCount():
                return "parts.number"
            case host.Stamp(failures):
                return f"call.stamp({self.failure_number(*failures)})"
            case host.Capacity():
                return self._capacity(term)
        raise TypeError(f"Python has no {term}")

    def _call(self, call: Call) -> str:
        match call.function, call.arguments:
            case "where", [condition, then, otherwise]:
                return f"{self.tight(then)} if {self.tight(condition)} else {self.tight(otherwise)}"
            case "neg", [operand]:
                return f"-{self.tight(operand)}"
            case "abs", [operand]:
                return f"abs({self.term(operand)})"
            case "not", [operand]:
                return f"{'not ' if operand.dtype == torch.bool else '~'}{self.tight(operand)}"
            case function, arguments if function in INFIX and function != "div":  # Python's `/` raises.
                return f" {INFIX[function]} ".join(map(self.tight, arguments))
        return f"numbers.{call.function}({self.listed(call.arguments)})"

    def _capacity(self, capacity: host.Capacity) -> str:
        def on_board(symbol: Symbol) -> str:
            return f"board[{capacity.slots[symbol]}]" if symbol in capacity.slots else symbol.name

        exact = sizes.to_text(capacity.size, on_board, self.size_functions)
        return f"call.capacity({self.size(capacity.bound)}, lambda board: {exact})"
