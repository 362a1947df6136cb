"""Compares the feed-forward block of `token_pruning` with the most multiply-adds that this machine can do.

python benchmarks/peak.py
"""

from __future__ import annotations

import ctypes
import os
import subprocess
import tempfile
from pathlib import Path

import torch
from rivals import Job, package
from timing import Work, Worker, race
from workloads import WORKLOADS

ROUNDS, STEPS, SUMS = 15, 200_000, 12
LANES = 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8
# Enough independent sums to hide the instruction's latency, and no memory traffic.
_SOURCE = f"""
typedef float Vector __attribute__((vector_size({4 * LANES})));
extern "C" void spin(int threads) {{
  #pragma omp parallel num_threads(threads)
  {{
    Vector sums[{SUMS}] = {{}}, a = Vector{{}} + 1.1f, b = Vector{{}} + 1e-3f;
    for (int step = 0; step < {STEPS}; ++step)
      #pragma GCC unroll {SUMS}
      for (Vector& sum : sums) asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  }}
}}
"""


def spinning(folder: Path) -> Work:
    flags = ["-O2", "-march=native", "-fopenmp", "-shared", "-fPIC", "-o", folder / "spin.so", "-xc++", "-"]
    subprocess.run([os.environ.get("CXX", "g++"), *flags], input=_SOURCE, text=True, check=True)
    spin = ctypes.CDLL(str(folder / "spin.so")).spin
    return Work(lambda: spin(torch.get_num_threads()))


def main() -> None:
    torch.set_grad_enabled(False)
    threads, workload = torch.get_num_threads(), WORKLOADS["token_pruning"]
    torch.set_num_threads(1)  # A process whose OpenMP threads have started cannot fork.
    model, calls = workload.model(), workload.calls()
    kept = [(tokens[importance > 0.7],) for tokens, importance in calls]
    rows = sum(len(tokens) for (tokens,) in kept) / len(kept)
    torch.set_num_threads(threads)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        block = Job(model.block, kept, folder)
        workers = {
            "peak": Worker(lambda: spinning(folder)),
            "block": Worker(lambda: Work(package(block), block.calls)),
        }
        seconds = race(workers, ROUNDS)
    peak = 2 * threads * STEPS * SUMS * LANES / seconds["peak"]
    rate = 2 * rows * sum(each.numel() for each in model.parameters() if each.dim() == 2) / seconds["block"]
    print(f"The block does {rate / 1e9:.0f} GFLOP/s, {rate / peak:.0%} of the peak of {peak / 1e9:.0f}")


if __name__ == "__main__":
    main()
