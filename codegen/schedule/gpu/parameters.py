"""A kernel's parameters, in the order that it first needs them, so that equal kernels print alike."""

from __future__ import annotations

from collections.abc import Collection, Hashable
from typing import Protocol

import torch

from latebind.codegen.loops.statements import BOARD
from latebind.codegen.loops.terms import Buffer, Local, Term
from latebind.lowering.tensor_ir.expr import Failure
from latebind.lowering.tensor_ir.sizes import Size, Symbol
from latebind.lowering.tensor_ir.values import Storage, Value, storage_of


class Host(Protocol):
    """What a kernel needs to know of the host program at its launch."""

    # The board's slot for each size that the host does not know.
    slots: dict[Symbol, int]
    is_side_by_side: bool

    def is_number(self, value: Value) -> bool:
        """Whether it is a scalar that the host holds."""


class Parameters:
    def __init__(self, host: Host, written: Collection[Value] = ()) -> None:
        self.host, self._written = host, written
        # What the host passes for each.
        self.buffers: dict[Buffer, Storage | Buffer] = {}
        self.numbers: dict[Local, Term] = {}
        self.failures: list[Failure] = []
        # No position in the kernel exceeds all of these.
        self.reaches: list[Size] = []
        self._tensors: dict[tuple[Storage, torch.dtype, bool], Buffer] = {}
        self._locals: dict[Hashable, Local] = {}

    def buffer(self, value: Value) -> Buffer:
        """Views of one block of memory share a buffer."""
        storage, is_written = storage_of(value), value in self._written
        key = storage, value.dtype, is_written
        if key not in self._tensors:
            self._tensors[key] = Buffer("out" if is_written else "in", value.dtype, is_written)
            self.buffers[self._tensors[key]] = storage
        return self._tensors[key]

    def scratch(self, name: str, storage: Storage, is_written: bool) -> Buffer:
        """Memory that no tensor of the program has."""
        buffer = Buffer(name, storage.first.dtype, is_written, is_numbered=False)
        self.buffers[buffer] = storage
        return buffer

    def board(self) -> Buffer:
        self.buffers[BOARD] = BOARD
        return BOARD

    def number(self, key: Hashable, name: str, argument: Term, dtype: torch.dtype = torch.int64) -> Local:
        """The parameter that receives `argument`. Requests with equal keys share it."""
        if key not in self._locals:
            self._locals[key] = Local(name, dtype)
            self.numbers[self._locals[key]] = argument
        return self._locals[key]

    def may_report(self, failure: Failure) -> None:
        self.board()
        if failure not in self.failures:
            self.failures.append(failure)
