"""Runs the GPU tests, then times each workload beside eager and Inductor, and prints a table.

    python benchmarks/gpu.py [--minutes 8] [--skip-tests] [WORKLOAD ...]

Every contender has a process of its own. All compile at once, and then take turns on the GPU.
"""

from __future__ import annotations

import argparse
import importlib.util
import multiprocessing
import os
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves
from workloads import WORKLOADS

# Each multiplies a workload's sizes until it fills a GPU. The token merge stays small, to measure overhead.
SCALES = {
    "detection_postprocess": 4,
    "graph_edge_filter": 20,
    "image_token_merge": 4,
    "jagged_attention_pool": 32,
    "jagged_self_attention": 16,
    "length_regulator": 32,
    "masked_depth_loss": 16,
    "moe_experts": 32,
    "spectrum": 128,
    "token_pruning": 16,
    "voxel_downsample": 16,
}
OURS: dict[str, dict[str, Any]] = {
    "latebind": {"backend": "latebind", "fullgraph": True},
    "latebind, graphs": {"backend": "latebind", "fullgraph": True, "mode": "reduce-overhead"},
}
PEERS: dict[str, dict[str, Any] | None] = {
    "eager": None,
    "inductor": {"fullgraph": True},
    "inductor, breaks": {},
}
CONTENDERS = {**OURS, **PEERS}
ROUNDS, ROUND_SECONDS = 5, 0.05
TESTS_SHARE, SECONDS_TO_FINISH = 0.35, 15


def prepare(name: str, settings: dict[str, Any] | None, device: str, scale: float) -> Callable[[], float]:
    """Compiles a workload and checks it against eager. Returns a function that times one call."""
    torch.manual_seed(0)
    torch.compiler.reset()
    model = WORKLOADS[name].model().to(device)
    calls = [[tensor.to(device) for tensor in call] for call in WORKLOADS[name].calls(scale)]
    function = model if settings is None else torch.compile(model, dynamic=True, **settings)
    for call in calls:
        found, expected = (
            [leaf.values() if leaf.is_nested else leaf for leaf in tree_leaves(each(*call))]
            for each in (function, model)
        )
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)

    def one_round() -> float:
        count, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < ROUND_SECONDS:
            for call in calls:
                function(*call)
            torch.get_device_module(device).synchronize()
            count += len(calls)
        return elapsed / count

    return lambda: statistics.median(one_round() for _ in range(ROUNDS))


def serve(pipe: Connection, contender: str, device: str) -> None:
    """For each workload that it is sent: reports when it is ready, and then, when asked, its time."""
    warnings.simplefilter("ignore")
    torch.set_grad_enabled(False)
    torch.backends.cudnn.allow_tf32 = False
    while True:
        name, scale = pipe.recv()
        try:
            timer = prepare(name, CONTENDERS[contender], device, scale)
            pipe.send("ready")
            pipe.recv()
            pipe.send(timer())
        except Exception as error:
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


def measure(names: Sequence[str], device: str, factor: float, deadline: float) -> dict[str, dict[str, Any]]:
    """For each workload and contender: seconds per call, or what went wrong."""
    workers: dict[str, Worker] = {}
    table: dict[str, dict[str, Any]] = {}
    try:
        for position, name in enumerate(names):
            left = deadline - time.monotonic()
            # A workload may borrow from those after it, but not starve them.
            limit = time.monotonic() + min(left, 2.5 * left / (len(names) - position))
            for contender in CONTENDERS:
                if contender not in workers or not workers[contender].is_alive:
                    workers[contender] = Worker(contender, device)
                workers[contender].pipe.send((name, SCALES.get(name, 1) * factor))
            row = table[name] = {contender: worker.answer(limit) for contender, worker in workers.items()}
            for contender, worker in workers.items():
                if row[contender] == "ready":
                    worker.pipe.send("time it")
                    row[contender] = worker.answer(min(time.monotonic() + 10, deadline + 5))
    finally:
        for worker in workers.values():
            worker.stop()
    return table


def speedup(row: dict[str, Any]) -> float | None:
    """The fastest peer's time over that of latebind's default mode."""
    peers = [row[peer] for peer in PEERS if isinstance(row[peer], float)]
    return min(peers) / row["latebind"] if peers and isinstance(row["latebind"], float) else None


def print_table(table: dict[str, dict[str, Any]]) -> None:
    def line(first: str, cells: Sequence[str]) -> None:
        print(f"| {first:<22} | {' | '.join(f'{cell:>16}' for cell in cells)} |")

    line("microseconds per call", [*CONTENDERS, "speedup"])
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
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "tests/triton"]
    command += ["-n", str(processes)] if processes else []
    try:
        finished = subprocess.run(command, cwd=Path(__file__).parents[1], timeout=seconds, check=False)
    except subprocess.TimeoutExpired:
        return "timed out"
    return "failed" if finished.returncode else "passed"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", help=" ".join(WORKLOADS))
    parser.add_argument("--minutes", type=float, default=8, help="for the tests and the benchmark together")
    parser.add_argument("--skip-tests", action="store_true")
    parser.add_argument("--scale", type=float, default=1, help="multiplies every size")
    parser.add_argument("--device", default="cuda")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"no such workload: {' '.join(sorted(unknown))}")
    if options.device != "cpu" and not torch.cuda.is_available():
        parser.error("PyTorch finds no CUDA GPU")
    deadline = time.monotonic() + 60 * options.minutes - SECONDS_TO_FINISH
    tests = "skipped" if options.skip_tests else run_tests(60 * options.minutes * TESTS_SHARE)
    table = measure(options.workloads or list(WORKLOADS), options.device, options.scale, deadline)
    machine = "CPU" if options.device == "cpu" else torch.cuda.get_device_name(options.device)
    print(f"\n{machine}, torch {torch.__version__}. GPU tests {tests}.")
    print_table(table)
    complete = all(isinstance(row[ours], float) for row in table.values() for ours in OURS)
    return 0 if complete and tests in ("passed", "skipped") else 1


if __name__ == "__main__":
    sys.exit(main())
