"""How work reaches the stream: at once, or a stretch at a time as a CUDA graph."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
import triton
from torch import Tensor

_MOST_STRETCHES = 256
# A shorter stretch is launched as fast as it is replayed.
_SHORTEST_STRETCH = 2


def current_stream(device: int) -> int:
    return triton.runtime.driver.active.get_current_stream(device)


class Queue:
    """Issues everything at once, on the stream that was current when the call began."""

    def __init__(self, stream: int) -> None:
        self.stream = stream

    def launch(
        self,
        launcher: Callable[..., None],
        grid: Sequence[int],
        arguments: Sequence[int],
        used: Sequence[Tensor],
    ) -> None:
        launcher(self.stream, grid, arguments)

    def run(self, function: Callable[..., Any], *arguments: Any) -> None:
        """A call into PyTorch's libraries that writes only to its arguments, and never waits."""
        function(*arguments)

    def flush(self) -> None:
        """Puts all the work so far on the stream."""


class Graphs:
    """The stretches that a program has run, and a graph for each that it has run twice.

    A stretch is known by all its arguments, addresses included. The allocator hands out the same
    addresses once a workload repeats, so nothing is copied into or out of fixed buffers.
    """

    def __init__(self, device: int) -> None:
        self.device = device
        self._known: OrderedDict[Hashable, Any] = OrderedDict()
        self._lock = threading.Lock()
        self._side_stream: Any = None

    def run(self, key: Hashable, issue: Callable[[int], None], stream: int) -> None:
        with self._lock:
            if key not in self._known:
                self._known[key] = None
                if len(self._known) > _MOST_STRETCHES:
                    self._known.popitem(last=False)
                return issue(stream)
            self._known.move_to_end(key)
            if self._known[key] is None:
                self._known[key] = self.capture(issue)
            self._known[key].replay()

    def capture(self, issue: Callable[[int], None]) -> Any:
        # `torch.cuda.graph` would empty the allocator's cache, and so change the addresses.
        graph = torch.cuda.CUDAGraph()
        self._side_stream = self._side_stream or torch.cuda.Stream(self.device)
        with torch.cuda.stream(self._side_stream):
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                issue(self._side_stream.cuda_stream)
            finally:
                graph.capture_end()
        return graph


class ReplayingQueue(Queue):
    """Collects work until the host needs a result. It holds the tensors, so none is reused meanwhile."""

    def __init__(self, stream: int, graphs: Graphs) -> None:
        super().__init__(stream)
        self._graphs = graphs
        self._keys: list[Hashable] = []
        self._work: list[tuple[Callable[..., Any], Sequence[int] | None, Sequence[Any], Any]] = []

    def launch(
        self,
        launcher: Callable[..., None],
        grid: Sequence[int],
        arguments: Sequence[int],
        used: Sequence[Tensor],
    ) -> None:
        self._keys.append((launcher, grid, arguments))
        self._work.append((launcher, grid, arguments, used))

    def run(self, function: Callable[..., Any], *arguments: Any) -> None:
        if any(isinstance(x, Tensor) and x.get_device() != self._graphs.device for x in arguments):
            self.flush()
            return super().run(function, *arguments)
        self._keys.append((function, *map(_identity, arguments)))
        self._work.append((function, None, arguments, None))

    def flush(self) -> None:
        keys, work = self._keys, self._work
        self._keys, self._work = [], []

        def issue(stream: int) -> None:
            for function, grid, arguments, _ in work:
                if grid is None:
                    function(*arguments)
                else:
                    function(stream, grid, arguments)

        if len(work) < _SHORTEST_STRETCH:
            issue(self.stream)
        else:
            self._graphs.run((self.stream, *keys), issue, self.stream)


def _identity(argument: Any) -> Hashable:
    if isinstance(argument, Tensor):
        return argument.data_ptr(), argument.dtype, argument.shape, argument.stride()
    return argument
