"""The file of measurements, which each run adds to."""

from __future__ import annotations

import json
import os
import platform
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch


@dataclass
class Row:
    """One of our routes and its peers at one point, all from one run."""

    suite: str
    route: str
    workload: str
    label: str = ""
    seconds: dict[str, float] = field(default_factory=dict)  # of a call, or until the first result
    peak_bytes: dict[str, int] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    input_bytes: int = 0
    machine: str = field(default_factory=lambda: _machine())

    @property
    def speedup(self) -> float | None:
        """The fastest peer's time over ours."""
        return self.speedup_without()

    def speedup_without(self, *left_out: str) -> float | None:
        peers = [seconds for rival, seconds in self.seconds.items() if rival not in (self.route, *left_out)]
        return min(peers) / self.seconds[self.route] if peers and self.route in self.seconds else None


def select(rows: Iterable[Row], suite: str, route: str | None = None) -> list[Row]:
    return [row for row in rows if row.suite == suite and route in (None, row.route)]


def read(path: Path) -> list[Row]:
    """The latest row of each point."""
    lines = path.read_text().splitlines() if path.exists() else []
    rows = (Row(**json.loads(line)) for line in lines)
    return list({(row.suite, row.route, row.workload, row.label): row for row in rows}.values())


def append(path: Path, row: Row) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        print(json.dumps(asdict(row)), file=file)


def _machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return (
        f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}"
        f" ({torch.backends.cpu.get_cpu_capability()}), Python {platform.python_version()},"
        f" torch {torch.__version__.partition('+')[0]}"
    )
