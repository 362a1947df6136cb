"""Replays a whole call as one CUDA graph, without running the host program.

That serves a call whose host never waits before the end, since all that it does then follows from its
arguments' layouts. The first such call notes what it allocates. Later ones take all their scratch memory as
one block, and are known by the addresses of that block, of their arguments and of their results.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from latebind.runtime_ext.gpu.call import Call, Setting, Sizes
from latebind.runtime_ext.gpu.graphs import Graphs
from latebind.runtime_ext.gpu.queues import Queue, ReplayingQueue, library_settings

HostProgram = Callable[[Call, Sequence[Any]], list[Any]]

_ALIGNMENT, _MOST_PLANS, _MOST_ADDRESSES = 256, 256, 256


@dataclass
class _Plan:
    """What a call with these layouts of its arguments allocates and returns."""

    scratch_bytes: int = 0
    tensors: list[tuple[Sizes, Sizes, torch.dtype]] = field(default_factory=list)
    # A number, or a place among the arguments and those tensors, with the window onto it if there is one.
    results: list[Any] = field(default_factory=list)
    may_fail: bool = False
    graphs: dict[Hashable, Any] = field(default_factory=dict)


def _room(length: int, dtype: torch.dtype) -> int:
    return -(-length * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT


class _Noting(Call):
    """An ordinary call that makes a plan."""

    def __init__(self, setting: Setting, queue: Queue) -> None:
        super().__init__(setting, queue)
        self.plan, self.has_waited, self._is_settled = _Plan(), False, False
        self._tensors: list[Tensor] = []
        self._windows: list[tuple[Tensor, Tensor, tuple[Any, ...]]] = []

    def scratch(self, length: int, dtype: torch.dtype, device: str | None = None) -> Tensor:
        self.plan.scratch_bytes += _room(length, dtype)
        self.has_waited |= device is not None
        return super().scratch(length, dtype, device)

    def tensor(self, sizes: Sizes, strides: Sizes, dtype: torch.dtype, device: str | None = None) -> Tensor:
        self.plan.tensors.append((sizes, strides, dtype))
        self.has_waited |= device is not None
        tensor = super().tensor(sizes, strides, dtype, device)
        self._tensors += [] if self.has_waited else [tensor]
        return tensor

    def window(self, owner: Tensor, *how: Any) -> Tensor:
        window = super().window(owner, *how)
        self._windows += [(window, owner, how)] if self._is_settled else []
        return window

    def read(self) -> list[int]:
        self.has_waited |= not self._is_settled
        return super().read()

    def fall_back(self, number: int, *operands: Any) -> list[Tensor]:
        self.has_waited = True
        return super().fall_back(number, *operands)

    def settle(self) -> None:
        self._is_settled, self.plan.may_fail = not self.has_waited, self.may_have_failed
        super().settle()

    def finished(self, arguments: Sequence[Any], results: Sequence[Any]) -> _Plan | None:
        places = {id(each): place for place, each in enumerate([*arguments, *self._tensors])}
        windows = {id(window): (owner, how) for window, owner, how in self._windows}
        for result in results:
            owner, how = windows.get(id(result), (result, None))
            if isinstance(result, Tensor) and id(owner) not in places:
                return None
            self.plan.results.append((places[id(owner)], how) if isinstance(result, Tensor) else result)
        return None if self.has_waited else self.plan


class _Planned(Call):
    """A call whose memory has been allocated already."""

    def __init__(self, setting: Setting, queue: Queue, block: Tensor, tensors: Iterator[Tensor]) -> None:
        super().__init__(setting, queue)
        self._block, self._tensors, self._used = block, tensors, 0

    def scratch(self, length: int, dtype: torch.dtype, device: str | None = None) -> Tensor:
        start, self._used = self._used, self._used + _room(length, dtype)
        return self._block[start : start + length * dtype.itemsize].view(dtype)

    def tensor(self, sizes: Sizes, strides: Sizes, dtype: torch.dtype, device: str | None = None) -> Tensor:
        return next(self._tensors)


class Replayer:
    def __init__(self, program: HostProgram, setting: Setting, device: int) -> None:
        self._program, self._setting, self._graphs = program, setting, Graphs(device)
        self._plans: dict[Hashable, _Plan | None] = {}

    def __call__(self, arguments: Sequence[Any], stream: int) -> list[Any]:
        layouts = self._layouts(arguments, stream)
        if plan := self._plans.get(layouts):
            return self._as_planned(plan, arguments, stream)
        if layouts is None or layouts in self._plans or len(self._plans) >= _MOST_PLANS:
            return self._program(Call(self._setting, ReplayingQueue(stream, self._graphs)), arguments)
        call = _Noting(self._setting, Queue(stream))
        results = self._program(call, arguments)
        self._plans[layouts] = call.finished(arguments, results)
        return results

    def _layouts(self, arguments: Sequence[Any], stream: int) -> Hashable | None:
        """None if the host may read an argument's elements. It tells apart arguments that are one object."""
        found: list[Any] = [stream, library_settings()]
        first_places: dict[int, int] = {}
        for place, x in enumerate(arguments):
            if not isinstance(x, Tensor):
                found.append(repr(x))  # 0.0 equals -0.0.
            elif x.get_device() == self._graphs.device:
                found += x.shape, x.stride(), first_places.setdefault(id(x), place)
            else:
                return None
        return tuple(found)

    def _as_planned(self, plan: _Plan, arguments: Sequence[Any], stream: int) -> list[Any]:
        plain = Call(self._setting, Queue(stream))
        block = plain.scratch(plan.scratch_bytes, torch.uint8)
        tensors = [plain.tensor(*each) for each in plan.tensors]
        held = [*arguments, *tensors, block, plain.board]
        addresses = tuple(x.data_ptr() for x in held if isinstance(x, Tensor))
        if (graph := plan.graphs.get(addresses)) is None:
            queue = ReplayingQueue(stream, self._graphs)
            call = _Planned(self._setting, queue, block, iter(tensors))
            call.board = plain.board
            results = self._program(call, arguments)
            if queue.graph is not None and len(plan.graphs) < _MOST_ADDRESSES:
                plan.graphs[addresses] = queue.graph
            return results
        graph.replay()
        if plan.may_fail:
            plain.read()

        def tensor(place: int, how: tuple[Any, ...] | None) -> Tensor:
            return held[place] if how is None else plain.window(held[place], *how)

        return [tensor(*each) if isinstance(each, tuple) else each for each in plan.results]
