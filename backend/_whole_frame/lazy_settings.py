"""Attributes that a model works out from its first input's sizes and then keeps, such as a pyramid's scales.

A graph that sets them would serve that one call. So eager sets them first, if that changes no result.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from latebind._control_flow.objects.object_snapshot import ObjectSnapshot
from latebind._export.check.eager_run import Eager
from latebind._export.state.dropped_state import differences, second_call_is_as_first
from latebind._export.state.first_call import newly_set


class LazySettings:
    def __init__(self, call: Callable[[], Any]) -> None:
        self._eager = Eager(call, ((), {}))
        self._is_due = self._was_tried = False

    def review(self, snapshot: ObjectSnapshot) -> bool:
        """Looks at what a trace did to the model. True if that calls for another trace."""
        self._is_due = not self._was_tried and any(newly_set(snapshot))
        return self._is_due

    def settle(self) -> None:
        """Between traces."""
        if not self._is_due:
            return
        self._is_due, self._was_tried = False, True
        if not second_call_is_as_first(self._eager):
            return
        before = ObjectSnapshot([self._eager.model])
        with self._eager.undone() as run:
            run.call()
            changes = [
                (before.reached[key], *change)
                for key, after in before.changes().items()
                for change in differences(before, key, after)
            ]
        if all(old is None and type(holder) is dict for holder, _, old, _ in changes):
            for holder, name, _, new in changes:
                holder[name] = new
