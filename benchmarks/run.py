"""Measures latebind on the CPU beside its peers, and prints Markdown tables.

    python benchmarks/run.py [SUITE ...] [--only WORKLOAD ...]

inference    each workload under torch.compile, beside eager and Inductor
training     a forward and backward step
skew         a jagged batch with one huge row, beside an even one of the same total
selectivity  masks that keep from 0.1% to all of the rows
size         inputs from a tenth to ten times the size
"""

from __future__ import annotations

import argparse
import functools
import statistics
from collections.abc import Callable, Iterable
from typing import Any

import torch
from timing import Setup, Timing, race
from torch.utils._pytree import tree_leaves
from workloads import WORKLOADS, Calls, jagged_batch

COMPILERS: dict[str, Callable[[Any], Any]] = {
    "latebind": functools.partial(torch.compile, backend="latebind", fullgraph=True, dynamic=True),
    "eager": lambda model: model,
    "Inductor": functools.partial(torch.compile, fullgraph=True, dynamic=True),
    "Inductor, breaks": functools.partial(torch.compile, dynamic=True),
}


def step(function: Any, model: torch.nn.Module, args: tuple[torch.Tensor, ...], training: bool) -> Any:
    results = function(*args)
    if not training:
        return results
    leaves = [args[0], *model.parameters()]
    return torch.autograd.grad(results, leaves, torch.ones_like(results))


def rival(name: str, compiler: str, make_calls: Callable[[], Calls], training: bool = False) -> Setup:
    def setup() -> Callable[[], object]:
        torch.set_grad_enabled(training)
        model, calls = WORKLOADS[name].model(), make_calls()
        function = COMPILERS[compiler](model)
        for args in calls:
            args[0].requires_grad_(training)
            ours, eagers = (tree_leaves(step(f, model, args, training)) for f in (function, model))
            torch.testing.assert_close(ours, eagers, rtol=1e-3, atol=1e-3, equal_nan=True)
        return lambda: [step(function, model, args, training) for args in calls]

    return setup


def compare(rows: Iterable[tuple[str, str, Callable[[], Calls]]], training: bool = False) -> None:
    times = " | ".join(f"{name} (ms)" for name in COMPILERS)
    print(f"| Workload | {times} | Speed-up | Peak MB, ours / eager |")
    print("|---" + "|--:" * (len(COMPILERS) + 2) + "|")
    ratios = []
    for label, name, make_calls in rows:
        timings = race({compiler: rival(name, compiler, make_calls, training) for compiler in COMPILERS})
        ours, peers = timings["latebind"], [timing for who, timing in timings.items() if who != "latebind"]
        ratios.append(min(peer.seconds for peer in peers) / ours.seconds)
        cells = [f"{timings[who].seconds * 1e3:.3f}" if who in timings else "fails" for who in COMPILERS]
        memory = f"{megabytes(ours)} / {megabytes(timings['eager'])}"
        print(f"| {label} | {' | '.join(cells)} | {ratios[-1]:.2f} | {memory} |", flush=True)
    print(f"\nGeometric mean {statistics.geometric_mean(ratios):.2f}, least {min(ratios):.2f}.\n")


def megabytes(timing: Timing) -> str:
    return f"{timing.peak_bytes / 2**20:.1f}"


def inference(names: list[str]) -> None:
    compare((name, name, WORKLOADS[name].calls) for name in names)


def training(names: list[str]) -> None:
    chosen = [name for name in ("masked_depth_loss", "token_pruning") if name in names]
    compare(((name, name, WORKLOADS[name].calls) for name in chosen), training=True)


def selectivity(names: list[str]) -> None:
    compare(
        (f"{name}, {keep:.1%} kept", name, functools.partial(WORKLOADS[name].calls, keep=keep))
        for name in names
        for keep in (0.001, 0.03, 0.5, 1.0)
        if WORKLOADS[name].has_mask
    )


def size(names: list[str]) -> None:
    compare(
        (f"{name}, size x{scale}", name, functools.partial(WORKLOADS[name].calls, scale))
        for name in names
        for scale in (0.1, 10)
    )


def skew(_: list[str]) -> None:
    short = [10] * 5000
    batches = {
        "even": [20] * 10_000,
        "huge row first": [100_000, *short, *short],
        "huge row in the middle": [*short, 100_000, *short],
    }

    def pooling(lengths: list[int]) -> Callable[[], object]:
        # Eager would pad this to 10,001 rows of 100,000, so the reference takes a row at a time.
        torch.set_grad_enabled(False)
        function = COMPILERS["latebind"](WORKLOADS["jagged_attention_pool"].model())
        values, offsets = jagged_batch(torch.tensor(lengths), 64)
        rows = torch.nn.functional.layer_norm(values, (64,)).split(lengths)
        expected = torch.stack([(row.softmax(0) * row).sum(0) for row in rows])
        torch.testing.assert_close(function(values, offsets), expected, rtol=1e-3, atol=1e-3)
        return lambda: function(values, offsets)

    timings = race({label: functools.partial(pooling, lengths) for label, lengths in batches.items()})
    print("| Rows | Time (ms) | Ratio | Peak MB | Ratio |\n|---|--:|--:|--:|--:|")
    for label, timing in timings.items():
        time, memory = (
            timing.seconds / timings["even"].seconds,
            timing.peak_bytes / timings["even"].peak_bytes,
        )
        print(f"| {label} | {timing.seconds * 1e3:.2f} | {time:.2f} | {megabytes(timing)} | {memory:.2f} |")
    print()


SUITES = {suite.__name__: suite for suite in (inference, training, skew, selectivity, size)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("suites", nargs="*", default=["inference", "training", "skew"], metavar="SUITE")
    parser.add_argument(
        "--only", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS), metavar="WORKLOAD"
    )
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"no such suite: {', '.join(sorted(unknown))}")
    for suite in options.suites:
        print(f"## {suite}\n")
        SUITES[suite](options.only)


if __name__ == "__main__":
    main()
