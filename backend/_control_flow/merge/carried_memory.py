"""What memory the tensors that a loop carries may share, after any number of steps."""

from __future__ import annotations

from collections.abc import Sequence

from latebind._control_flow.merge.path_state import Origin
from latebind._tracer.interface import Memory, Region, Uncertain


def leaves_aliases(body: Region, end: Sequence[Origin]) -> bool:
    """Whether a step may hand on a tensor that shares memory with another, or with one from outside."""
    memories = [each for memory, _ in end for each in (memory, *memory.may_alias)]
    return len(set(memories)) < len(memories) or any(memory.region is not body for memory in memories)


def ends_of_any_step(body: Region, parameters: Sequence[Memory], end: Sequence[Origin]) -> list[list[Origin]]:
    """`end`, and what else each slot may hold: with `a, b = b, c`, `a` gets what `b` got a step earlier."""
    slots = {memory: slot for slot, memory in enumerate(parameters)}
    sources = [
        [slots[x] for x in (memory, *memory.may_alias) if x in slots] if memory.region is body else []
        for memory, _ in end
    ]
    reached = [[slot] for slot in range(len(end))]
    for found in reached:
        for slot in found:
            found += [source for source in sources[slot] if source not in found]
    count = max(map(len, reached), default=1)
    return [[end[found[n % len(found)]] for found in reached] for n in range(count)]


def stale(paths: Sequence[Sequence[Origin]]) -> set[int]:
    """The slots that an update through an alias may have changed, so that they cannot be read."""
    return {slot for path in paths for slot, (_, held) in enumerate(path) if isinstance(held, Uncertain)}
