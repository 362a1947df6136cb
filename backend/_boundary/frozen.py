"""Ties packed weights to the lifetime of the weights that they were packed from."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

Run = Callable[[Sequence[Any]], list[Any]]


class InstancePerModel:
    """Models of one class share a compiled graph. Each gets an instance of it, which dies with its weights.

    An instance knows its packed weights by their address alone, and a freed model's addresses come back.
    """

    def __init__(self, new_instance: Callable[[], Run], frozen_positions: Sequence[int]) -> None:
        self._new_instance, self._positions = new_instance, frozen_positions
        self._instances: dict[tuple[int, ...], tuple[Run, list[weakref.ref[Any]]]] = {}

    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        # A storage has one Python object for as long as it lives.
        storages = [arguments[position].untyped_storage() for position in self._positions]
        key, instances = tuple(map(id, storages)), self._instances
        if key not in instances:
            watchers = [weakref.ref(storage, lambda _: instances.pop(key, None)) for storage in storages]
            instances[key] = self._new_instance(), watchers
        return instances[key][0](arguments)
