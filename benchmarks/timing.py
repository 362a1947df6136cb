"""Times rivals side by side: each in a process of its own, taking turns, so that noise hits all alike."""

from __future__ import annotations

import ctypes
import multiprocessing
import statistics
import time
import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

import torch

ROUNDS, ROUND_SECONDS = 7, 0.15

# Builds a rival, checks it, and returns a function that does one unit of its work.
Setup = Callable[[], Callable[[], object]]


@dataclass(frozen=True)
class Timing:
    seconds: float  # the median over the rounds
    peak_bytes: int  # resident memory that one unit of work adds


def race(rivals: Mapping[str, Setup]) -> dict[str, Timing]:
    """Leaves out, with a note, any rival whose setup raises."""
    context, workers = multiprocessing.get_context("fork"), {}
    for name, setup in rivals.items():
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs, setup), daemon=False)
        process.start()
        theirs.close()
        reply = ours.recv()
        if isinstance(reply, str):
            print(f"  ({name} fails: {reply})", flush=True)
            process.join()
        else:
            workers[name] = process, ours, reply
    samples: dict[str, list[float]] = {name: [] for name in workers}
    for _ in range(ROUNDS):
        for name, (_, pipe, _) in workers.items():
            time.sleep(0.05)  # lets the previous rival's threads stop spinning
            pipe.send(True)
            samples[name].append(pipe.recv())
    for process, pipe, _ in workers.values():
        pipe.send(False)
        process.join()
    return {name: Timing(statistics.median(samples[name]), reply) for name, (_, _, reply) in workers.items()}


def _serve(pipe: Connection, setup: Setup) -> None:
    warnings.simplefilter("ignore")
    torch.manual_seed(0)

    try:
        work = setup()
    except Exception as error:
        pipe.send(f"{type(error).__name__}: {' '.join(str(error).split())[:100]}")
        return
    pipe.send(_peak_bytes(work))
    while pipe.recv():
        count, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < ROUND_SECONDS:
            work()
            count += 1
        pipe.send(elapsed / count)


def _peak_bytes(work: Callable[[], object]) -> int:
    """Measured on a new thread, which has no scratch memory cached. Linux only."""
    status = Path("/proc/self/status")

    def kilobytes(field: str) -> int:
        return next(
            int(line.split()[1]) for line in status.read_text().splitlines() if line.startswith(field)
        )

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = kilobytes("VmRSS")
    with ThreadPoolExecutor(1) as thread:
        thread.submit(torch.set_grad_enabled(torch.is_grad_enabled())(work)).result()
    return (kilobytes("VmHWM") - before) * 1024
