"""Attributes that a model works out in its first call and then keeps, such as a feature pyramid's scales.

Computing them in every call would not be what eager does, so the example is taken for the first call.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from latebind._export.heap import Heap
from latebind._export.templates import take_apart
from latebind._torch_private.fake_tensors import SYMBOLIC
from latebind._torch_private.symbols import tree_map

_DEEPEST = 4


class FirstCall:
    def __init__(self, model: Callable[..., Any], example: tuple[tuple[Any, ...], dict[str, Any]]) -> None:
        self._model, self._example = model, example
        self._was_run = False
        # An object's attributes, the name of one, and its value.
        self._kept: list[tuple[dict[str, Any], str, Any]] = []
        self._wanted: list[tuple[dict[str, Any], str]] = []

    def preset(self) -> None:
        for attributes, name, value in self._kept:
            attributes[name] = value

    def review(self, heap: Heap) -> bool:
        """Looks at what a trace did to the model. True if that calls for another trace."""
        if any(attributes.get(name) is not value for attributes, name, value in self._kept):
            self._kept = []  # They change in every call, so they are not settings.
            return True
        self._wanted = [] if self._was_run else list(_newly_set(heap))
        return bool(self._wanted)

    def run(self, held: list[Tensor]) -> None:
        """If attributes are wanted, calls the model on real tensors, and leaves no sign of that."""
        if not self._wanted:
            return
        heap, self._was_run = Heap([self._model]), True
        args, kwargs = tree_map(lambda x: x.clone() if isinstance(x, Tensor) else x, self._example)
        with torch.no_grad(), torch.random.fork_rng(devices=_gpus(held)):
            saved = [(x, x.clone()) for x in held]
            try:
                self._model(*args, **kwargs)
                self._kept = [(attributes, name, attributes[name]) for attributes, name in self._wanted]
            finally:
                heap.restore()
                for tensor, before in saved:
                    if not torch.equal(tensor, before):
                        tensor.copy_(before)
        self._wanted = []


def _gpus(tensors: list[Tensor]) -> set[torch.device]:
    return {x.device for x in tensors if x.is_cuda}


def _newly_set(heap: Heap) -> Iterator[tuple[dict[str, Any], str]]:
    for key in heap.changes():
        if isinstance(attributes := heap.reached[key], dict):
            before = heap.before[key]
            for name, old in zip(before.keys, before.values, strict=True):
                parts = list(_parts(attributes.get(name), _DEEPEST)) if old is None else []
                if any(isinstance(x, SYMBOLIC) for x in parts) and not any(
                    isinstance(x, Tensor) for x in parts
                ):
                    yield attributes, name


def _parts(value: Any, depth: int) -> Iterator[Any]:
    yield value
    if depth and (inside := take_apart(value)):
        for item in inside[1]:
            yield from _parts(item, depth - 1)
