"""`latebind.profile`: where the time of one call goes."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from latebind import _kernel_events

_MOST_LINES = 40


@dataclass(frozen=True)
class KernelTime:
    """All the runs of one kernel from one line of one module."""

    name: str
    location: str
    module: str
    runs: int
    seconds: float


@dataclass(frozen=True)
class Profile:
    """Print it for a report. `kernels` has the slowest first, and `seconds` is the whole call's time."""

    seconds: float
    kernels: list[KernelTime]

    def __str__(self) -> str:
        if not self.kernels:
            return (
                f"The call took {self.seconds * 1e3:.3f} ms, and ran none of latebind's kernels on the CPU."
            )
        shown, others = self.kernels[:_MOST_LINES], self.kernels[_MOST_LINES:]
        rows = [(each.seconds, str(each.runs), each.name, each.location, each.module) for each in shown]
        if others:
            seconds, runs = sum(each.seconds for each in others), sum(each.runs for each in others)
            rows.append((seconds, str(runs), f"{len(others)} more", "", ""))
        rows.append(
            (self.seconds - sum(each.seconds for each in self.kernels), "", "outside kernels", "", "")
        )
        table = [["ms", "Share", "Runs", "Kernel", "Line", "Module"]]
        table += [[f"{row[0] * 1e3:.3f}", f"{row[0] / self.seconds:.0%}", *row[1:]] for row in rows]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = [f"The call took {self.seconds * 1e3:.3f} ms."]
        for row in table:
            cells = (f"{cell:{'>' if n < 3 else '<'}{widths[n]}}" for n, cell in enumerate(row))
            lines.append("  ".join(["", *cells]).rstrip())
        return "\n".join(lines)


def profile(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Profile:
    """Calls a compiled model or a loaded file twice, and times the kernels of the second call.

    The first call compiles, packs weights and warms the caches. Both change state as any call does.
    """
    model(*args, **kwargs)
    _kernel_events.listeners.append(listener := _kernel_events.Listener())
    try:
        start = time.perf_counter()
        model(*args, **kwargs)
        seconds = time.perf_counter() - start
    finally:
        _kernel_events.listeners.remove(listener)
    slowest_first = listener.nanoseconds.most_common()
    return Profile(seconds, [KernelTime(*each, listener.runs[each], ns / 1e9) for each, ns in slowest_first])
