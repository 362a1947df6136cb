"""Finds out whether the program would catch an error that an operator raises on bad data.

A graph runs after Python has left the `try` around it, so such an operator has to stay out of the graph.
"""

from __future__ import annotations

import builtins
import dis
import functools
import inspect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from types import CodeType
from typing import Any

import torch

from latebind._torch_private.decompositions import OpOverload
from latebind._torch_private.symbols import is_late

_DATA_ERRORS = (
    RuntimeError,
    IndexError,
    ValueError,
    ZeroDivisionError,
    OverflowError,
    torch.linalg.LinAlgError,
)
# These reject some floating-point values, or hold a graph that may.
_CHECK_VALUES = (
    "_assert", "_check", "bernoulli", "binary_cross_entropy", "cholesky", "cond", "histc", "inverse",
    "linalg_", "multinomial", "normal", "poisson", "quantile", "while_loop",
)  # fmt: skip
_ALWAYS_JUMP = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")


def may_fail_on_data(target: Any, operands: Sequence[Any]) -> bool:
    """Whether the call could raise for some values of its operands and not for others."""
    tensors = [x for x in operands if isinstance(x, torch.Tensor)]
    if is_late(*operands) or any(x.is_nested or _may_be_index(x) for x in tensors):
        return True
    is_custom = isinstance(target, OpOverload) and target.namespace != "aten"
    name = target if isinstance(target, str) else getattr(target, "__name__", "")
    return is_custom or name.startswith(_CHECK_VALUES)


def _may_be_index(x: torch.Tensor) -> bool:
    return not (x.is_floating_point() or x.is_complex() or x.dtype == torch.bool)


def is_caught(code: CodeType, line: int, names: Mapping[str, Any]) -> bool:
    """Whether an `except` of this function may swallow or replace such an error from this line."""
    flow = _flow_of(code)
    pending = [
        flow.handler(each) for each in flow.instructions if each.positions and each.positions.lineno == line
    ]
    seen = set()
    while pending:
        if (index := pending.pop()) is None or index in seen:
            continue
        seen.add(index)
        instruction = flow.instructions[index]
        if instruction.opname == "RERAISE" or (instruction.opname, instruction.arg) == ("RAISE_VARARGS", 0):
            pending.append(flow.handler(instruction))
        elif instruction.opname.startswith(("RETURN", "RAISE")):
            return True
        elif instruction.opname == "WITH_EXCEPT_START":
            pending.append(flow.next(index, "RERAISE"))  # `may_swallow` answers for the context manager.
        elif instruction.opname == "CHECK_EXC_MATCH" and not _may_match(flow.instructions[:index], names):
            pending.append(flow.target(flow.instructions[flow.next(index, "POP_JUMP")]))
        else:
            pending += flow.successors(index)
    return False


def may_swallow(manager: object) -> bool:
    """Whether its `__exit__` can return anything but a false constant, as in `contextlib.suppress`."""
    instructions = _flow_of(inspect.unwrap(type(manager).__exit__).__code__).instructions  # type: ignore[attr-defined]
    for previous, instruction in itertools.pairwise(instructions):
        if instruction.opname == "RETURN_CONST" and instruction.argval:
            return True
        is_false = previous.opname == "LOAD_CONST" and not previous.argval and not instruction.is_jump_target
        if instruction.opname == "RETURN_VALUE" and not is_false:
            return True
    return False


def _may_match(before: Sequence[dis.Instruction], names: Mapping[str, Any]) -> bool:
    """Whether the classes that the last of these instructions load include an error on data."""
    loads: list[dis.Instruction] = []
    for instruction in reversed(before):
        if instruction.opname not in ("LOAD_GLOBAL", "LOAD_ATTR", "BUILD_TUPLE", "EXTENDED_ARG"):
            break
        loads.insert(0, instruction)
    classes: list[Any] = []
    for load in loads:
        if load.opname == "LOAD_GLOBAL":
            classes.append(names.get(load.argval, vars(builtins).get(load.argval)))
        elif load.opname == "LOAD_ATTR" and classes:
            classes.append(inspect.getattr_static(classes.pop(), load.argval, None))
        elif load.opname == "LOAD_ATTR" or (load.opname == "BUILD_TUPLE" and load.argval > len(classes)):
            return True
    if not classes or not all(isinstance(each, type) for each in classes):
        return True
    return any(issubclass(error, tuple(classes)) for error in _DATA_ERRORS)


class _Flow:
    """Where control can go from each instruction of a function."""

    def __init__(self, code: CodeType) -> None:
        bytecode = dis.Bytecode(code)
        self.instructions = list(bytecode)
        self._entries = bytecode.exception_entries  # type: ignore[attr-defined]
        self._indices = {instruction.offset: n for n, instruction in enumerate(self.instructions)}

    def handler(self, instruction: dis.Instruction) -> int | None:
        covering = (entry for entry in self._entries if entry.start <= instruction.offset < entry.end)
        return next((self._indices[entry.target] for entry in covering), None)

    def target(self, jump: dis.Instruction) -> int:
        return self._indices[jump.argval]

    def next(self, index: int, prefix: str) -> int:
        return next(
            n for n in range(index, len(self.instructions)) if self.instructions[n].opname.startswith(prefix)
        )

    def successors(self, index: int) -> Iterator[int]:
        instruction = self.instructions[index]
        if instruction.opcode in dis.hasjrel:
            yield self.target(instruction)
        if instruction.opname not in _ALWAYS_JUMP:
            yield index + 1


_flow_of = functools.lru_cache(256)(_Flow)
