"""Attributes that a model works out in its first call and then keeps, such as a feature pyramid's scales.

Computing them in every call would not be what eager does, so the example is taken for the first call.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from latebind._control_flow.merge.templates import take_apart
from latebind._control_flow.objects.object_snapshot import ObjectSnapshot
from latebind._export.check.eager_run import Eager
from latebind._torch_private.fake_tensors import SYMBOLIC

_DEEPEST = 4


class FirstCall:
    def __init__(self, eager: Eager) -> None:
        self._eager = eager
        self._was_run = False
        # An object's attributes, the name of one, and its value.
        self._kept: list[tuple[dict[str, Any], str, Any]] = []
        self._wanted: list[tuple[dict[str, Any], str]] = []

    def preset(self) -> None:
        for attributes, name, value in self._kept:
            attributes[name] = value

    def review(self, snapshot: ObjectSnapshot) -> bool:
        """Looks at what a trace did to the model. True if that calls for another trace."""
        if any(attributes.get(name) is not value for attributes, name, value in self._kept):
            self._kept = []  # They change in every call, so they are not settings.
            return True
        self._wanted = [] if self._was_run else list(newly_set(snapshot))
        return bool(self._wanted)

    def run(self) -> None:
        """If attributes are wanted, calls the model on real tensors, and leaves no sign of that."""
        if not self._wanted:
            return
        self._was_run = True
        with self._eager.undone() as run:
            run.call()
            self._kept = [(attributes, name, attributes[name]) for attributes, name in self._wanted]
        self._wanted = []


def newly_set(snapshot: ObjectSnapshot) -> Iterator[tuple[dict[str, Any], str]]:
    for key in snapshot.changes():
        if isinstance(attributes := snapshot.reached[key], dict):
            before = snapshot.before[key]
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
