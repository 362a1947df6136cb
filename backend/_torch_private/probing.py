"""Running a function on plain tensors in the middle of tracing, and watching what it does."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch._dispatch.python import no_python_dispatcher
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from latebind._torch_private.patches.gate import hooks_enabled


class Observer(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.tags: set[torch.Tag] = set()

    def __torch_dispatch__(self, op: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.tags.update(op.tags)
        return op(*args, **(kwargs or {}))


@contextlib.contextmanager
def outside_tracing() -> Iterator[Observer]:
    with (
        hooks_enabled(False),
        _disable_current_modes(),
        no_python_dispatcher(),
        torch._C.DisableTorchFunction(),
        torch.inference_mode(False),
        torch.no_grad(),
        torch.random.fork_rng(devices=[]),
        Observer() as observer,
    ):
        yield observer


def was_written(x: torch.Tensor) -> bool:
    return x._version > 0
