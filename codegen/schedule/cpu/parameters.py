"""A kernel's parameters, in the order that it first needs them, so that equal kernels print alike."""

from __future__ import annotations

from collections.abc import Collection

import torch

from latebind.codegen.loops.terms import ONE, ZERO, Buffer, Extent, Local, Memory, Term
from latebind.codegen.schedule.scope import symbols_of
from latebind.lowering.tensor_ir import sizes
from latebind.lowering.tensor_ir.sizes import Size, Symbol
from latebind.lowering.tensor_ir.values import Value


class Parameters:
    """`filtered` is the filter result whose bits the kernel sets, or whose rows it loops over."""

    def __init__(self, written: Collection[Value], filtered: Value | None) -> None:
        self._written, self._filtered = written, filtered
        self.selection = Buffer(
            "selection", torch.bool, filtered in written, Memory.SELECTION, is_numbered=False
        )
        # A run of the filter's rows, which the loop over them lists.
        self.rows = Buffer("rows", torch.int64, is_numbered=False)
        self._buffers: dict[Value, Buffer] = {}
        self._symbols: dict[Symbol, Local] = {}
        self._sizes: dict[Size, Term] = {sizes.ZERO: ZERO, sizes.ONE: ONE}

    def buffer(self, value: Value) -> Buffer:
        if value is self._filtered:
            return self.rows
        if value not in self._buffers:
            is_written = value in self._written
            self._buffers[value] = Buffer("out" if is_written else "in", value.dtype, is_written)
        return self._buffers[value]

    def size(self, size: Size) -> Term:
        if size not in self._sizes:
            held = {symbol: self._symbols.setdefault(symbol, Local("n")) for symbol in symbols_of(size)}
            self._sizes[size] = held.get(size) or Extent(size, held)
        return self._sizes[size]

    def arguments(self) -> dict[Buffer | Local, Value | Term]:
        """What the host passes for each."""
        given: dict[Buffer | Local, Value | Term] = {self.selection: self._filtered} if self._filtered else {}
        given.update((buffer, value) for value, buffer in self._buffers.items())
        given.update((local, Extent(symbol)) for symbol, local in self._symbols.items())
        return given
