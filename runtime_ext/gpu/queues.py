"""How work reaches the stream: at once, or a stretch at a time as a CUDA graph."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
import triton
from torch import Tensor

from latebind.runtime_ext.gpu.graphs import Graphs

# A shorter stretch is launched as fast as it is replayed.
_SHORTEST_STRETCH = 2


def current_stream(device: int) -> int:
    return triton.runtime.driver.active.get_current_stream(device)


def library_settings() -> Hashable:
    """What chooses the kernels of cuBLAS and cuDNN. A graph keeps those that it was captured with."""
    matmul: Any = torch.backends.cuda.matmul
    cudnn: Any = torch.backends.cudnn
    return matmul.fp32_precision, cudnn.conv.fp32_precision, cudnn.deterministic


class Queue:
    """Issues everything at once, on the stream that was current when the call began."""

    def __init__(self, stream: int, is_captured: bool = False) -> None:
        # Inside the user's own CUDA graph nothing runs yet, so the host cannot wait for it.
        self.stream, self.is_captured = stream, is_captured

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

    def stop_replaying(self) -> None:
        """The rest of the call has sizes from data among its arguments, so it would seldom recur."""


class ReplayingQueue(Queue):
    """Collects work until the host needs a result. It holds the tensors, so none is reused meanwhile."""

    def __init__(self, stream: int, graphs: Graphs) -> None:
        super().__init__(stream)
        self.graph: Any = None  # of the latest stretch, if that has one
        self._graphs, self._is_collecting = graphs, True
        self._keys: list[Hashable] = []
        self._work: list[tuple[Callable[..., Any], Sequence[int] | None, Sequence[Any], Any]] = []

    def launch(
        self,
        launcher: Callable[..., None],
        grid: Sequence[int],
        arguments: Sequence[int],
        used: Sequence[Tensor],
    ) -> None:
        if not self._is_collecting:
            return super().launch(launcher, grid, arguments, used)
        self._keys.append((launcher, grid, arguments))
        self._work.append((launcher, grid, arguments, used))

    def run(self, function: Callable[..., Any], *arguments: Any) -> None:
        if any(isinstance(x, Tensor) and x.get_device() != self._graphs.device for x in arguments):
            self.stop_replaying()
        if not self._is_collecting:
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
            self.graph = self._graphs.run((self.stream, library_settings(), *keys), issue, self.stream)

    def stop_replaying(self) -> None:
        self.flush()
        self._is_collecting = False


def _identity(argument: Any) -> Hashable:
    if isinstance(argument, Tensor):
        return argument.data_ptr(), argument.dtype, argument.shape, argument.stride()
    return argument
