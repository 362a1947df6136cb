"""Prints the terms and the statements that kernels and host code have in common."""

from __future__ import annotations

import torch

from latebind.codegen.cpp import syntax
from latebind.codegen.loops import statements, terms
from latebind.codegen.loops.statements import Statement
from latebind.codegen.loops.terms import Buffer, Call, Intrinsic, Local, Memory, Operation, Read, Term
from latebind.codegen.loops.writer import Writer
from latebind.lowering.tensor_ir import dtypes
from latebind.lowering.tensor_ir.functions import FUNCTIONS
from latebind.lowering.tensor_ir.printer import INFIX

_IN_MATH_HEADER = frozenset(name for name, function in FUNCTIONS.items() if function.cost > 4)
_CONSTANTS = {
    Operation.ALL_LANES: "AllLanes{}",
    Operation.VECTOR_WIDTH: "kLanes",
    Operation.PREFETCH_DISTANCE: "kAhead",
}


def type_of(holder: Term | terms.Accumulator) -> str:
    assert isinstance(holder.dtype, torch.dtype)
    return syntax.value_type(holder.dtype, holder.is_vector)


def _is_subscripted(buffer: Buffer, mask: Term | None) -> bool:
    """Whether an access is one element of a tensor, with nothing to convert."""
    return mask is None and buffer.memory is Memory.TENSOR and buffer.dtype not in dtypes.NARROW


class CppWriter(Writer):
    indent, longest_inline = "  ", 56
    size_functions = ("size_div", "lesser", "greater")

    def __init__(self, headers: set[str]) -> None:
        super().__init__()
        self.headers = headers

    def fresh(self, prefix: str) -> str:
        return syntax.variable(super().fresh(prefix))

    def definition(self, local: Local, text: str) -> str:
        return f"const {type_of(local)} {self.define(local)} = {text};"

    def term(self, term: Term) -> str:
        match term:
            case Local():
                return self.names[term]
            case terms.Extent(size):
                return syntax.integer(int(size)) if size.is_Integer else self.extent(term)
            case terms.Linear():
                return self.linear(term)
            case Call():
                return self._call(term)
            case terms.Literal(value, dtype):
                return syntax.literal(value, dtype)
            case Read():
                return self._read(term)
            case terms.Cast(operand, torch.dtype() as target):
                function = "narrow" if target in dtypes.NARROW else "convert"
                return f"{function}<{dtypes.NAMES[target]}>({self.term(operand)})"
            case terms.Fold(_, terms.Total(accumulator)):
                return f"{self.names[accumulator]}.across()"
            case terms.Total(accumulator, column):
                return f"{self.names[accumulator]}.total({self.listed([column])})"
            case Intrinsic(Operation.BROADCAST, [operand]):
                return f"{type_of(term)}({self.term(operand)})"
            case Intrinsic(Operation.ANY | Operation.COUNT_LANES | Operation.IOTA as operation, arguments):
                return f"{operation.spelling}({self.listed(arguments)})"
            case Intrinsic(operation) if operation in _CONSTANTS:
                return _CONSTANTS[operation]
        raise TypeError(f"C++ has no {term}")

    def _call(self, call: Call) -> str:
        function, arguments = call.function, call.arguments
        if function in ("and", "or", "xor") and call.dtype == torch.bool and not call.is_vector:
            # Not `&&`, which would branch on data. The `int` tells Clang that this is meant.
            operands = [f"int({self.term(arguments[0])})", *map(self.tight, arguments[1:])]
            return f"bool({f' {INFIX[function]} '.join(operands)})"
        if function in INFIX:
            return f" {INFIX[function]} ".join(map(self.tight, arguments))
        if function == "neg":
            return f"-{self.tight(arguments[0])}"
        if function == "not":
            return f"{'!' if call.dtype == torch.bool else '~'}{self.tight(arguments[0])}"
        if function in _IN_MATH_HEADER:
            self.headers.add("simd/math.h")
        return f"{'select' if function == 'where' else function}({self.listed(arguments)})"

    def _read(self, read: Read) -> str:
        buffer, position = read.buffer, read.position
        if _is_subscripted(buffer, read.mask) and buffer.dtype != torch.bool:
            return f"{self.names[buffer]}[{self.term(position)}]"
        if position.is_vector:
            return f"gather({self.names[buffer]}, {self.listed([position, read.mask])})"
        arguments = [self.address(buffer, position), *map(self.term, filter(None, [read.stride, read.mask]))]
        return f"{'load_strided' if read.stride else 'load'}({', '.join(arguments)})"

    def _store(self, store: statements.Store) -> str:
        buffer, position = store.buffer, store.position
        if _is_subscripted(buffer, store.mask):
            return f"{self.names[buffer]}[{self.term(position)}] = {self.term(store.value)};"
        if position.is_vector:
            return f"scatter({self.names[buffer]}, {self.listed([position, store.value, store.mask])});"
        rest = self.listed([store.stride, store.value, store.mask])
        return f"{'store_strided' if store.stride else 'store'}({self.address(buffer, position)}, {rest});"

    def statement(self, statement: Statement) -> None:
        match statement:
            case statements.Store():
                self.line(self._store(statement))
            case statements.Variable(local, initial):
                self.line(
                    f"{type_of(local)} {self.define(local)} = {self.term(initial) if initial else '{}'};"
                )
            case statements.Assign(local, value):
                self.line(f"{self.names[local]} = {self.term(value)};")
            case statements.If(condition, body, None):
                self.nested(f"if ({self.term(condition)}) {{", body, "}")
            case statements.If(condition, body, list() as otherwise):
                self.nested(f"if ({self.term(condition)}) {{", body)
                self.nested("} else {", otherwise, "}")
            case statements.Fail(when, failure):
                self.line(f"if ({self.term(when)}) fail({syntax.failure_arguments(failure)});")
            case statements.CheckIndex(local, position, size, wraps, failure, mask):
                function = f"checked_index<Negative::{'kWraps' if wraps else 'kFails'}>"
                call = f"{function}({self.listed([position, size, mask])},"
                self.line(
                    f"const {type_of(local)} {self.define(local)} = {call}",
                    f"    {syntax.failure_arguments(failure, 2)});",
                )
            case _:
                raise TypeError(f"C++ has no {type(statement).__name__}")
