"""Checks loop IR: each name is used where its one definition reaches, and types and lanes agree."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from latebind.codegen.loops import host, statements, terms
from latebind.codegen.loops.statements import BLOCK, Block, Kernel, Statement
from latebind.codegen.loops.terms import Buffer, Extent, Local, Memory, Name, Term
from latebind.lowering.tensor_ir import dtypes
from latebind.lowering.tensor_ir.functions import FUNCTIONS
from latebind.lowering.tensor_ir.values import Storage, Value


class InvalidLoops(AssertionError):
    """A fault of the scheduler."""


def verify(module: host.Module) -> None:
    _Verifier(is_host=True).block(module.body)


def verify_kernel(kernel: Kernel) -> None:
    verifier = _Verifier(is_host=False)
    verifier.define([*kernel.parameters, BLOCK if kernel.block else None])
    verifier.block(kernel.body)


def _require(holds: object, problem: str, subject: object) -> None:
    if not holds:
        raise InvalidLoops(
            f"{problem}: {subject.name if isinstance(subject, Name) else type(subject).__name__}"
        )


def _names_in(field: Any) -> Iterator[Name]:
    if isinstance(field, Name):
        yield field
    elif isinstance(field, list | tuple):
        for item in field:
            yield from _names_in(item)


def _is_integer(term: Term) -> bool:
    return term.dtype in (torch.int64, terms.INDEX, torch.int32)


class _Verifier:
    def __init__(self, is_host: bool) -> None:
        self.is_host, self.is_parallel = is_host, False
        self.visible: dict[Name, None] = {}  # in the order of their definitions
        self.defined: set[Name] = set()
        self.variables: set[Local] = set()

    def define(self, field: Any) -> None:
        for name in _names_in(field):
            _require(name not in self.defined, "defined twice", name)
            if isinstance(name, Buffer) and name.memory in (Memory.STACK, Memory.SCRATCH):
                _require(name.length, "allocated without a length", name)
                self.use(name.length)
            self.defined.add(name)
            self.visible[name] = None

    def forget_since(self, count: int) -> None:
        while len(self.visible) > count:
            self.visible.popitem()

    def block(self, block: Block) -> None:
        count = len(self.visible)
        for statement in block:
            self.statement(statement)
        self.forget_since(count)

    def statement(self, statement: Statement) -> None:
        fields = vars(statement)
        for name, field in fields.items():
            if name not in statement.blocks and name not in statement.defines and name not in statement.binds:
                self.use(field)
        self.check_statement(statement)
        if statement.blocks:
            count, was_parallel = len(self.visible), self.is_parallel
            self.is_parallel |= isinstance(statement, statements.ParallelLoop)
            self.define([fields[name] for name in statement.binds])
            for name in statement.blocks:
                self.block(fields[name] or [])
            self.forget_since(count)
            self.is_parallel = was_parallel
        for name in statement.defines:
            self.define(fields[name])

    def use(self, field: Any) -> None:
        if isinstance(field, Name):
            # The host's buffers are tensors, which the tensor IR's verifier has followed.
            if field not in self.visible and not (self.is_host and isinstance(field, Buffer)):
                _require(False, "used outside the reach of its definition", field)
        elif isinstance(field, Extent):
            if not self.is_host and not field.size.is_Integer:
                _require(field.symbols, "no local holds a symbol", field)
                self.use(field.symbols)
        elif isinstance(field, (Term, statements.Partition)):
            for part in vars(field).values():
                self.use(part)
            self.check_term(field)
        elif isinstance(field, (list, tuple, dict)):
            for item in field.values() if isinstance(field, dict) else field:
                self.use(item)

    def check_term(self, term: object) -> None:
        match term:
            case terms.Call(function, arguments):
                _require(
                    function in FUNCTIONS or function in terms.POSITION_FUNCTIONS, "no such function", term
                )
                if function == "where":
                    _require(arguments[0].dtype == torch.bool, "a condition is not a bool", term)
            case terms.Read():
                self.check_access(term)
            case terms.Total(accumulator, column):
                _require((column is None) == (accumulator.columns is None), "wrong columns", accumulator)
            case terms.Intrinsic(operation, arguments):
                _require(len(arguments) == operation.arity, "wrong number of arguments", term)

    def check_access(self, access: terms.Read | statements.Store) -> None:
        buffer, mask = access.buffer, access.mask
        _require(_is_integer(access.position), "a position is not an integer", buffer)
        _require(mask is None or mask.dtype == torch.bool, "a mask is not a bool", buffer)
        is_vector = access.position.is_vector or access.stride is not None
        _require(mask is not None or not is_vector, "a vector reaches memory without a mask", buffer)

    def check_statement(self, statement: Statement) -> None:
        match statement:
            case statements.Let(local, value):
                _require(
                    (local.dtype, local.is_vector) == (value.dtype, value.is_vector), "wrong type", local
                )
            case statements.Store(buffer, _, value, mask):
                self.check_access(statement)
                _require(buffer.is_written, "stored to, but read-only", buffer)
                is_widened = buffer.dtype == torch.int64 and (_is_integer(value) or value.dtype == torch.bool)
                _require(
                    is_widened or value.dtype == dtypes.computed(buffer.dtype),
                    "stores the wrong type",
                    buffer,
                )
                _require(mask is not None or not value.is_vector, "a vector is stored without a mask", buffer)
            case statements.Compress(buffer, _, value):
                is_floats = value.is_vector and value.dtype == buffer.dtype == torch.float32
                _require(is_floats and buffer.memory is Memory.STACK, "cannot compress into", buffer)
            case statements.Variable(local):
                self.variables.add(local)
            case statements.Assign(local, value):
                _require(local in self.variables, "assigned to, but not a variable", local)
                _require(
                    (local.dtype, local.is_vector) == (value.dtype, value.is_vector), "wrong type", local
                )
            case statements.Accumulate(accumulator, value, _, column):
                _require(value.dtype == accumulator.dtype, "accumulates the wrong type", accumulator)
                _require(accumulator.is_vector or not value.is_vector, "accumulates a vector", accumulator)
                _require((column is None) == (accumulator.columns is None), "wrong columns", accumulator)
            case statements.If(condition):
                _require(condition.dtype == torch.bool, "a condition is not a bool", statement)
                _require(not condition.is_vector, "branches on a vector", statement)
            case statements.Mark(selection):
                _require(
                    selection.memory is Memory.SELECTION and selection.is_written, "cannot mark", selection
                )
            case (
                statements.SerialLoop(start=start, stop=stop) | statements.VectorLoop(start=start, stop=stop)
            ):
                _require(not (start.is_vector or stop.is_vector), "a loop's bound is a vector", statement)
            case statements.ParallelLoop():
                _require(not self.is_parallel, "a parallel loop inside another", statement)
            case host.Launch(kernel, arguments):
                _require(len(arguments) == len(kernel.parameters), "wrong number of arguments", statement)
                for parameter, given in zip(kernel.parameters, arguments, strict=True):
                    is_memory = isinstance(given, Value | Storage | Buffer)
                    _require(is_memory == isinstance(parameter, Buffer), "wrong kind of argument", parameter)
                verify_kernel(kernel)
