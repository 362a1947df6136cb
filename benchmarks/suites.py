"""The points at which a workload is measured: its inputs, and the routes that take part."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from applications import APPLICATIONS
from rivals import PEERS_OF, Function
from workloads import SMALLEST, WORKLOADS, Calls, jagged_batch

SUITES = ("first", "inference", "overhead", "selectivity", "size", "training", "skew", "applications")
OVERHEAD = "positive_sum"
PROGRAMS = {**WORKLOADS, OVERHEAD: SMALLEST, **APPLICATIONS}
SHARES, SCALES = (0.001, 0.01, 0.1, 0.5, 1.0), (0.1, 1, 10)
TRAINED = (
    "graph_edge_filter",
    "ignored_label_loss",
    "length_regulator",
    "masked_depth_loss",
    "moe_experts",
    "token_pruning",
)
_SHORT_ROWS = [10] * 5000
_ROW_LENGTHS = {
    "Even": [20] * 10_000,
    "The long one first": [100_000, *_SHORT_ROWS, *_SHORT_ROWS],
    "The long one in the middle": [*_SHORT_ROWS, 100_000, *_SHORT_ROWS],
}
# A `.pte` runs a package's code, within bounds that are fixed when it is written.
_UNBOUNDED = ("compile", "package")


@dataclass(frozen=True)
class Point:
    suite: str
    label: str
    calls: Callable[[], Calls]
    routes: tuple[str, ...] = tuple(PEERS_OF)
    reference: Function | None = None  # for inputs that no peer can take


def points_of(name: str) -> Iterator[Point]:
    calls = PROGRAMS[name].calls
    if name == OVERHEAD:
        yield Point("overhead", "", calls)
        return
    if name in APPLICATIONS:
        yield Point("applications", "", calls, ("package",))
        return
    yield Point("inference", "", calls)
    for share in SHARES if PROGRAMS[name].has_mask else ():
        yield Point("selectivity", f"{share * 100:g}%", functools.partial(calls, keep=share), _UNBOUNDED)
    for scale in SCALES:
        yield Point("size", f"{scale:g}x", functools.partial(calls, scale), _UNBOUNDED)
    if name == "jagged_attention_pool":
        for label, lengths in _ROW_LENGTHS.items():
            yield Point("skew", label, functools.partial(_one_batch, lengths), ("compile",), _pool_each_row)
    if name in TRAINED:
        yield Point("training", "", calls, ("compile",))


def _one_batch(lengths: list[int]) -> Calls:
    return [jagged_batch(torch.tensor(lengths), 64)]


def _pool_each_row(values: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    """Eager would pad an uneven batch to 10,001 rows of 100,000."""
    rows = torch.nn.functional.layer_norm(values, (64,)).split(offsets.diff().tolist())
    return torch.stack([(row.softmax(0) * row).sum(0) for row in rows])
