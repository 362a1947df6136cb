"""Times rivals side by side: each in a process of its own, taking turns, so that noise hits all alike."""

from __future__ import annotations

import ctypes
import multiprocessing
import os
import statistics
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

ROUNDS, ROUND_SECONDS, PATIENCE_SECONDS = 7, 0.1, 600
_M_ARENA_MAX = -8


class Failure(Exception):
    """A rival raised, crashed or never answered."""


@dataclass(frozen=True)
class Work:
    function: Callable[..., object]
    calls: Sequence[tuple[torch.Tensor, ...]] = ((),)

    def __call__(self) -> None:
        function = self.function
        for args in self.calls:
            function(*args)


class Worker:
    """A forked process that outlives any one piece of work, so that a rival compiles once for many."""

    def __init__(self, prepare: Callable[..., Work]) -> None:
        context = multiprocessing.get_context("fork")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, prepare))
        self._process.start()
        theirs.close()

    def load(self, *arguments: object) -> int:
        """Makes `prepare(*arguments)` the work that is measured, and returns the bytes of its inputs."""
        return self._ask("load", *arguments)

    def seconds(self, duration: float = 0) -> float:
        """The mean time of a call, over the whole work once and then until `duration` has passed."""
        return self._ask("seconds", duration)

    def peak_bytes(self) -> int:
        return self._ask("peak")

    def stop(self) -> None:
        self._process.kill()
        self._process.join()

    def _ask(self, *request: object) -> Any:
        try:
            self._pipe.send(request)
            if not self._pipe.poll(PATIENCE_SECONDS):
                self.stop()
                raise Failure("timed out")
            reply = self._pipe.recv()
        except (EOFError, ConnectionError):
            raise Failure("crashed") from None
        if isinstance(reply, Failure):
            raise reply
        return reply


def take_turns(workers: Mapping[str, Worker], rounds: int = ROUNDS) -> dict[str, float]:
    """The median seconds of each worker's loaded work."""
    samples: dict[str, list[float]] = {name: [] for name in workers}
    for _ in range(rounds):
        for name, worker in workers.items():
            time.sleep(0.05)  # lets the previous rival's threads stop spinning
            samples[name].append(worker.seconds(ROUND_SECONDS))
    return {name: statistics.median(seconds) for name, seconds in samples.items()}


def race(workers: Mapping[str, Worker], rounds: int) -> dict[str, float]:
    """`take_turns` for workers that have one piece of work, which this loads and warms up. It stops them."""
    try:
        for worker in workers.values():
            worker.load()
            worker.seconds()
        return take_turns(workers, rounds)
    finally:
        for worker in workers.values():
            worker.stop()


def _serve(pipe: Connection, prepare: Callable[..., Work]) -> None:
    warnings.simplefilter("ignore")
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    # glibc trims only its main arena fully, and pages left resident in another would hide a later peak.
    ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
    torch.manual_seed(0)
    while True:
        reply: object = None
        try:
            match pipe.recv():
                case "load", *arguments:
                    work = prepare(*arguments)
                    reply = sum(tensor.nbytes for args in work.calls for tensor in args)
                case "seconds", duration:
                    reply = _mean_seconds(work, duration)
                case ("peak",):
                    reply = _peak_bytes(work)
        except Exception as error:
            reply = Failure(f"{type(error).__name__}: {' '.join(str(error).split())[:160]}")
        pipe.send(reply)


def _mean_seconds(work: Work, duration: float) -> float:
    count, elapsed, start = 0, 0.0, time.perf_counter()
    while elapsed <= duration:
        work()
        count, elapsed = count + len(work.calls), time.perf_counter() - start
    return elapsed / count


def _peak_bytes(work: Work) -> int:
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
    return max(kilobytes("VmHWM") - before, 0) * 1024
