"""Captures stretches of work as CUDA graphs, and keeps them."""

from __future__ import annotations

import functools
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

import torch

# Puts a stretch of work on the stream that it is given.
Issue = Callable[[int], None]

_MOST_SEEN, _MOST_GRAPHS, _MOST_GRAPHS_FOR_A_STREAM = 256, 256, 4096


class Recorder:
    """Captures the graphs that are replayed on one stream. They run in turn, so they can share memory.

    It never destroys one: that would free the cuBLAS workspace which the others replay into
    (pytorch/pytorch#193402).
    """

    def __init__(self, device: int) -> None:
        self._side, self._pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()
        self._graphs: list[Any] = []
        self._lock = threading.Lock()

    def run_and_capture(self, issue: Issue) -> Any:
        """The graph, or None if there are too many."""
        current = torch.cuda.current_stream(self._side.device)
        if len(self._graphs) >= _MOST_GRAPHS_FOR_A_STREAM:
            return issue(current.cuda_stream)
        with self._lock, torch.cuda.stream(self._side):
            # Libraries set themselves up for each thread and stream, which must not happen in a capture.
            self._side.wait_stream(current)
            try:
                issue(self._side.cuda_stream)
            finally:
                current.wait_stream(self._side)
            # `torch.cuda.graph` would empty the allocator's cache, and so change the addresses.
            self._graphs.append(graph := torch.cuda.CUDAGraph())
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                issue(self._side.cuda_stream)
            finally:
                graph.capture_end()
        return graph


@functools.cache
def recorder_for(device: int, stream: int) -> Recorder:
    return Recorder(device)


class Graphs:
    """The stretches that a program has run lately, and a graph for each that it has run twice.

    A stretch is known by all its arguments, addresses included. The allocator hands out the same
    addresses once a workload repeats, so nothing is copied into or out of fixed buffers.
    """

    def __init__(self, device: int) -> None:
        self.device = device
        self._seen: OrderedDict[Hashable, None] = OrderedDict()
        self._graphs: dict[Hashable, Any] = {}
        self._lock = threading.Lock()

    def run(self, key: Hashable, issue: Issue, stream: int) -> Any:
        """Returns the stretch's graph, if it has one by now."""
        with self._lock:
            if graph := self._graphs.get(key):
                graph.replay()
            elif key in self._seen and len(self._graphs) < _MOST_GRAPHS:
                graph = self._graphs[key] = recorder_for(self.device, stream).run_and_capture(issue)
            else:
                self._seen[key] = None
                if len(self._seen) > _MOST_SEEN:
                    self._seen.popitem(last=False)
                issue(stream)
            return graph
