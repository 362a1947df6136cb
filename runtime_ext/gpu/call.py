"""One call of a compiled program: its memory, its host reads and its failures.

What the host may need from the device is on the board, a row of integers that one copy brings back:
    0   the stamp of a launch that failed, or 0; later launches then do nothing
    1   the stamp of the first failure, whose low bits are its number
    2-  the integers that its message shows, and after them the program's sizes
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from latebind.runtime_ext.gpu.queues import Queue

FAILURE_BITS = 24
# Up to this many elements, allocating or launching for a bound costs less than waiting for the size.
MOST_SPARE = 1 << 26
# The interpreter's cost is per block, so it takes blocks up to this many times larger.
INTERPRETED_BLOCK_SCALE = 128
# A scan or a filter is cut into at most this many parts, whose totals one tile holds.
MOST_PARTS = 1024

Sizes = tuple[int, ...]


class Parts(NamedTuple):
    """How a scan or a filter is cut up."""

    number: int
    length: int


@dataclass(frozen=True)
class Setting:
    """What every call of a program shares."""

    device: torch.device
    board_length: int
    # The type and the message of each failure. Each `{}` shows an integer.
    failures: Sequence[tuple[type[Exception], str]]
    fallbacks: Sequence[Callable[[Sequence[Any]], list[Tensor]]]
    # A tensor over another's memory that autograd does not take for a view: sizes, strides, offset.
    reinterpret: Callable[[Tensor, Sizes, Sizes, int], Tensor]


class Call:
    def __init__(self, setting: Setting, queue: Queue) -> None:
        self.setting, self.queue, self.device = setting, queue, setting.device
        self.is_interpreted, self.device_index = self.device.type == "cpu", self.device.index
        self._stamps = self._stamps_seen = 0
        # Inside `side_by_side`: the tensors, numbers and reach of each launch, by its kernel, grid and block.
        self.collected: dict[tuple[Any, ...], list[tuple[Sequence[Tensor], Sequence[int], int]]] | None = None
        self._shared_stamp: int | None = None

    # Memory

    @functools.cached_property
    def board(self) -> Tensor:
        return torch.zeros(self.setting.board_length, dtype=torch.int64, device=self.device)

    def scratch(self, length: int, dtype: torch.dtype, device: str | None = None) -> Tensor:
        return torch.empty(length, dtype=dtype, device=device or self.device)

    def tensor(self, sizes: Sizes, strides: Sizes, dtype: torch.dtype, device: str | None = None) -> Tensor:
        return torch.empty_strided(sizes, strides, dtype=dtype, device=device or self.device)

    def window(
        self, owner: Tensor, dtype: torch.dtype, sizes: Sizes, strides: Sizes, offset: int = 0
    ) -> Tensor:
        """The memory of `owner` from `offset` on, as another tensor."""
        if 0 in sizes:
            offset = 0  # It may point anywhere.
        if dtype == owner.dtype:
            return self.setting.reinterpret(owner, sizes, strides, offset)
        start = int(owner.storage_offset()) * owner.element_size() // dtype.itemsize
        other = torch.empty(0, dtype=dtype, device=owner.device)
        return other.set_(owner.untyped_storage(), start + offset, sizes, strides)

    def capacity(self, bound: int, exact: Callable[[list[int]], int]) -> int:
        """Room for a size that is on the device: its bound, unless that could waste much."""
        return max(bound if bound <= MOST_SPARE else exact(self.read()), 0)

    # Launches

    def block(self, rows: int, usual: int) -> int:
        if self.is_interpreted:
            return min(1 << (rows - 1).bit_length(), usual * INTERPRETED_BLOCK_SCALE)
        return usual

    def parts(self, rows: int, block: int) -> Parts:
        block = self.block(rows, block)
        length = block * max(-(-rows // (block * MOST_PARTS)), 1)
        return Parts(max(-(-rows // length), 1), length)

    @contextlib.contextmanager
    def side_by_side(self) -> Iterator[None]:
        """Issues the launches of each kernel as one, at the end. None of them may depend on another."""
        self.collected, self._shared_stamp = {}, self._stamps + 1
        yield
        collected, self.collected, self._shared_stamp = self.collected, None, None
        for (kernel, grid, block), launches in collected.items():
            kernel.launch_together(self, grid, launches, block)

    # Waiting for the device

    @property
    def may_have_failed(self) -> bool:
        return self._stamps > self._stamps_seen

    def read(self) -> list[int]:
        """The board, once all the work so far has run. Raises if any of it failed."""
        if self.queue.is_captured:
            raise RuntimeError(
                "this compiled function cannot be captured in a CUDA graph, because the host has to read"
                " a size or a condition from the GPU. `latebind.explain` lists those reads."
                ' With mode="reduce-overhead", latebind captures the work before them.'
            )
        self.queue.flush()
        board = self.board.tolist()
        if self._shared_stamp is None:  # The launches that are collected have not run yet.
            self._stamps_seen = self._stamps
        if board[0]:
            raise self.error(board[1] % (1 << FAILURE_BITS), *board[2:])
        return board

    def settle(self) -> None:
        """Issues all the work so far, and waits for it only if it may have failed."""
        if not self.may_have_failed:
            self.queue.flush()
        elif self.queue.is_captured:  # A replay can only fail as eager does.
            torch.ops.aten._assert_async.msg(
                self.board[0] == 0, "a check in code that latebind compiled failed"
            )
        else:
            self.read()

    def fall_back(self, number: int, *operands: Any) -> list[Tensor]:
        self.settle()  # ATen would assert on the device, for good, if it got an unchecked index.
        return self.setting.fallbacks[number](operands)

    # Failures

    def stamp(self, first_failure: int) -> int:
        """For a launch that can fail. Its high bits are greater than those of the launches before it."""
        self._stamps = self._shared_stamp or self._stamps + 1
        return (self._stamps << FAILURE_BITS) + first_failure

    def error(self, failure: int, *shown: int) -> Exception:
        kind, message = self.setting.failures[failure]
        return kind(functools.reduce(lambda text, number: text.replace("{}", str(number), 1), shown, message))


def expect_layout(tensor: Tensor, sizes: Sizes, strides: Sizes, what: str) -> None:
    if tensor.shape == sizes:
        actual = tensor.stride()
        if actual == strides or 0 in sizes:
            return
        if all(size == 1 or a == b for size, a, b in zip(sizes, actual, strides, strict=True)):
            return
    raise RuntimeError(
        f"expected sizes {sizes} and strides {strides}, but got {tuple(tensor.shape)} and {tensor.stride()},"
        f" for {what}"
    )
