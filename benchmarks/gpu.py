"""Runs the GPU tests, then times each workload beside eager and Inductor, and prints a table.

    python benchmarks/gpu.py [--minutes 8] [--skip-tests] [--modes MODE ...] [WORKLOAD ...]

Every contender has a process of its own. All compile at once, and then take turns on the GPU. The most
telling checks come first, and each result is printed and saved as it comes, so a run may be cut short.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import itertools
import json
import multiprocessing
import os
import signal
import statistics
import subprocess
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from suites import TRAINED
from torch.utils._pytree import tree_leaves
from workloads import WORKLOADS

ROOT = Path(__file__).parents[1]
# Each multiplies a workload's sizes until it fills a GPU. The token merge stays small, to measure overhead.
# The first five differ most in what they exercise.
SCALES = {
    "masked_depth_loss": 16,
    "moe_experts": 32,
    "jagged_self_attention": 16,
    "graph_edge_filter": 20,
    "detection_postprocess": 4,
    "token_pruning": 16,
    "jagged_attention_pool": 32,
    "ignored_label_loss": 16,
    "image_token_merge": 4,
    "length_regulator": 32,
    "spectrum": 128,
    "voxel_downsample": 16,
}
MODES = ("float32", "bfloat16", "training")
# The others hold coordinates, durations or an FFT, which need float32.
IN_BFLOAT16 = (
    "moe_experts",
    "jagged_self_attention",
    "token_pruning",
    "jagged_attention_pool",
    "ignored_label_loss",
)
# A launch at all, then the failures that must not break the context, then everything else.
TESTS = ("test_workloads", "test_failures", "test_launching", "test_sharing", "test_programs")
OURS: dict[str, dict[str, Any]] = {
    "latebind": {"backend": "latebind", "fullgraph": True},
    "latebind, graphs": {"backend": "latebind", "fullgraph": True, "mode": "reduce-overhead"},
}
PEERS: dict[str, dict[str, Any] | None] = {
    "eager": None,
    "inductor": {"fullgraph": True},
    "inductor, breaks": {},
    "rewritten": {},
}
CONTENDERS = {**OURS, **PEERS}
ROUNDS, ROUND_SECONDS = 5, 0.05
# Calls go through this many copies of the inputs, so that none is at the last call's address or in cache.
COPIES = 4
TESTS_SHARE, SECONDS_TO_FINISH, LONGEST_JOB_SECONDS = 0.35, 15, 120


def prepare(name: str, mode: str, contender: str, device: str, scale: float) -> Callable[[], float]:
    """Compiles a workload and checks it against eager. Returns a function that times one call."""
    torch.manual_seed(0)
    torch.compiler.reset()
    torch.set_grad_enabled(trains := mode == "training")
    dtype = torch.bfloat16 if mode == "bfloat16" else torch.float32

    def moved(x: torch.Tensor) -> torch.Tensor:
        return (
            x.to(device, dtype, copy=True).requires_grad_(trains)
            if x.is_floating_point()
            else x.to(device, copy=True)
        )

    model, originals = WORKLOADS[name].model().to(device, dtype), WORKLOADS[name].calls(scale)
    calls = [[*map(moved, call)] for call in originals * COPIES]
    forward, settings = model.rewritten if contender == "rewritten" else model, CONTENDERS[contender]
    forward = forward if settings is None else torch.compile(forward, dynamic=True, **settings)

    def step(run: Callable[..., Any], call: Sequence[torch.Tensor]) -> list[Any]:
        results = [leaf.values() if leaf.is_nested else leaf for leaf in tree_leaves(run(*call))]
        if not trains:
            return results
        inputs = [x for x in (*call, *model.parameters()) if x.requires_grad]
        loss = sum(x.square().mean() for x in results if x.requires_grad)
        return [*torch.autograd.grad(loss, inputs, materialize_grads=True)]

    for call in calls[: len(originals)]:
        for found, expected in zip(step(forward, call), step(model, call), strict=True):
            # In bfloat16 a tie may send a token to another expert, so only the whole has to be close.
            error, size = (x.double().norm() for x in (found.double() - expected.double(), expected))
            assert found.shape == expected.shape and error <= size * (0.1 if mode == "bfloat16" else 1e-3)

    def one_round() -> float:
        count, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < ROUND_SECONDS:
            for call in calls:
                step(forward, call)
            torch.get_device_module(device).synchronize()
            count += len(calls)
        return elapsed / count

    return lambda: statistics.median(one_round() for _ in range(ROUNDS))


def serve(pipe: Connection, contender: str, device: str) -> None:
    """For each workload that it is sent: reports when it is ready, and then, when asked, its time."""
    warnings.simplefilter("ignore")
    torch.backends.cudnn.allow_tf32 = False
    while True:
        name, mode, scale = pipe.recv()
        try:
            timer = prepare(name, mode, contender, device, scale)
            pipe.send("ready")
            pipe.recv()
            pipe.send(timer())
        except Exception as error:
            if contender in OURS:  # The peers are known to fail on some.
                print(
                    f"{contender} on {name}, {mode}:\n{traceback.format_exc()}", file=sys.stderr, flush=True
                )
            pipe.send("wrong" if isinstance(error, AssertionError) else "fails")


class Worker:
    def __init__(self, contender: str, device: str) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(theirs, contender, device))
        self.process.start()
        theirs.close()
        self.is_alive = True

    def answer(self, deadline: float) -> Any:
        try:
            if self.pipe.poll(max(deadline - time.monotonic(), 0)):
                return self.pipe.recv()
            outcome = "timed out"
        except (EOFError, ConnectionError):
            outcome = "crashed"
        self.stop()
        return outcome

    def stop(self) -> None:
        self.is_alive = False
        self.process.kill()
        self.process.join()


def jobs_of(names: Sequence[str], modes: Sequence[str]) -> list[tuple[str, str]]:
    """A workload in each of its modes before the next, so that a short run has tried every mode."""
    takes = {"float32": names, "bfloat16": IN_BFLOAT16, "training": TRAINED}
    return [(name, mode) for name, mode in itertools.product(names, modes) if name in takes[mode]]


def measure(
    jobs: Sequence[tuple[str, str]], device: str, factor: float, deadline: float
) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """For each job that there is time for, and each contender: seconds per call, or what went wrong."""
    workers: dict[str, Worker] = {}
    try:
        for name, mode in jobs:
            if time.monotonic() >= deadline:
                return
            limit = min(deadline, time.monotonic() + LONGEST_JOB_SECONDS)
            taking_part = [
                x for x in CONTENDERS if x != "rewritten" or hasattr(WORKLOADS[name].make_model, x)
            ]
            for contender in taking_part:
                if contender not in workers or not workers[contender].is_alive:
                    workers[contender] = Worker(contender, device)
                workers[contender].pipe.send((name, mode, SCALES.get(name, 1) * factor))
            row = dict.fromkeys(CONTENDERS, "") | {x: workers[x].answer(limit) for x in taking_part}
            for contender in taking_part:
                if row[contender] == "ready":
                    workers[contender].pipe.send("time it")
                    row[contender] = workers[contender].answer(min(time.monotonic() + 10, deadline + 5))
            yield name, mode, row
    finally:
        for worker in workers.values():
            worker.stop()


def speedup(row: dict[str, Any]) -> float | None:
    """The fastest peer's time over that of latebind's default mode."""
    peers = [row[peer] for peer in PEERS if isinstance(row[peer], float)]
    return min(peers) / row["latebind"] if peers and isinstance(row["latebind"], float) else None


def print_table(mode: str, table: dict[str, dict[str, Any]]) -> None:
    def line(first: str, cells: Sequence[str]) -> None:
        print(f"| {first:<22} | {' | '.join(f'{cell:>16}' for cell in cells)} |")

    line(f"{mode}, microseconds", [*CONTENDERS, "speedup"])
    line("-" * 22, ["-" * 15 + ":"] * (len(CONTENDERS) + 1))
    for name, row in table.items():
        times = [f"{row[c] * 1e6:.1f}" if isinstance(row[c], float) else row[c] for c in CONTENDERS]
        line(name, [*times, f"{ratio:.2f}" if (ratio := speedup(row)) else ""])
    if ratios := [ratio for ratio in map(speedup, table.values()) if ratio]:
        mean = statistics.geometric_mean(ratios)
        print(
            f"Geometric mean over the fastest peer: {mean:.2f}, on {len(ratios)} of {len(table)} workloads."
        )


def run_tests(seconds: float) -> str:
    processes = min(os.cpu_count() or 1, 8) if importlib.util.find_spec("xdist") else 0
    command = [sys.executable, "-m", "pytest", "-v", "--tb=long", "-m", "gpu"]
    command += [f"tests/triton/{name}.py" for name in TESTS]
    command += ["-n", str(processes)] if processes else []
    with subprocess.Popen(command, cwd=ROOT) as tests:
        try:
            return "failed" if tests.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            tests.send_signal(signal.SIGINT)  # So that pytest still prints the failures so far.
            with contextlib.suppress(subprocess.TimeoutExpired):
                tests.wait(SECONDS_TO_FINISH)
            tests.kill()
            return "timed out"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", help=" ".join(WORKLOADS))
    parser.add_argument("--minutes", type=float, default=8, help="for the tests and the benchmark together")
    parser.add_argument("--skip-tests", action="store_true")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--results", type=Path, default=ROOT / "build/benchmarks/gpu.jsonl", help="to add to")
    parser.add_argument("--scale", type=float, default=1, help="multiplies every size")
    parser.add_argument("--device", default="cuda")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"no such workload: {' '.join(sorted(unknown))}")
    if options.device != "cpu" and not torch.cuda.is_available():
        parser.error("PyTorch finds no CUDA GPU")
    deadline = time.monotonic() + 60 * options.minutes - SECONDS_TO_FINISH
    tests = "skipped" if options.skip_tests else run_tests(60 * options.minutes * TESTS_SHARE)
    machine = "CPU" if options.device == "cpu" else torch.cuda.get_device_name(options.device)
    about = {"machine": machine, "torch": str(torch.__version__), "tests": tests}
    jobs, tables = jobs_of(options.workloads or list(SCALES), options.modes), {}
    options.results.parent.mkdir(parents=True, exist_ok=True)
    for name, mode, row in measure(jobs, options.device, options.scale, deadline):
        tables.setdefault(mode, {})[name] = row
        line = json.dumps(about | {"workload": name, "mode": mode, "seconds": row})
        print(line, flush=True)
        with options.results.open("a") as file:
            print(line, file=file)
    print(f"\n{machine}, torch {torch.__version__}. GPU tests {tests}.")
    for mode, table in tables.items():
        print_table(mode, table)
    rows = [row for table in tables.values() for row in table.values()]
    complete = len(rows) == len(jobs) and all(isinstance(row[ours], float) for row in rows for ours in OURS)
    return 0 if complete and tests in ("passed", "skipped") else 1


if __name__ == "__main__":
    sys.exit(main())
