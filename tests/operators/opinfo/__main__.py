"""Runs OpInfo's samples, adds each outcome to a journal, and prints the counts.

A run that was stopped goes on where its journal ends. A sample that kills its process counts as crashed.
"""

import argparse
import collections
import dataclasses
import gc
import json
import logging
import multiprocessing
import signal
import sys
import time
import warnings
import zlib
from pathlib import Path
from unittest import mock

import torch
from operators.opinfo.checking import FAULTS, OUTCOMES, Checker, Verdict
from operators.opinfo.routes import ROUTES
from operators.opinfo.samples import DTYPES, operators, samples_of, seeded_from_outside

_CPU_SECONDS_FOR_A_SAMPLE = 120


class Journal:
    """A line of JSON for each sample. A later line replaces an earlier one."""

    def __init__(self, path, route):
        self.path, self.route = path, route

    def read(self):
        lines = self.path.read_text().splitlines() if self.path.exists() else []
        entries = (entry for entry in map(json.loads, lines) if entry.pop("route") == self.route)
        return {entry.pop("sample"): Verdict(**entry) for entry in entries}

    def add(self, key, verdict):
        with self.path.open("a") as file:
            file.write(json.dumps({"route": self.route, "sample": key, **dataclasses.asdict(verdict)}) + "\n")


def work(options, journal, done, again, ops, running):
    def starting(sample):
        running.value = sample.key.encode()
        signal.setitimer(signal.ITIMER_VIRTUAL, _CPU_SECONDS_FOR_A_SAMPLE)

    def report(sample, verdict):
        journal.add(sample.key, verdict)
        if verdict.outcome in FAULTS:
            print(sample.key, verdict.outcome, verdict.detail, sample.given.summary(), sep="  ", flush=True)

    # This rebuilds PyTorch's thread pool after the fork. Autograd's threads would race to do so, and abort.
    torch.set_num_threads(1)
    checker = Checker(ROUTES[options.route], report, starting)
    for op in ops:
        running.value = b""
        print(f"{time.process_time():6.0f} s  {op.full_name}", file=sys.stderr, flush=True)
        for dtype in options.dtypes:
            samples = samples_of(op, dtype, op.supports_autograd and not options.no_gradients)
            wanted = {x.key for x in samples[: options.cap]} | again
            pending = sorted((x for x in samples if x.key not in done), key=lambda x: x.key not in wanted)
            if compilations := sum(x.key in wanted for x in pending):
                checker.check(pending, compilations)
    checker.flush()


def supervise(options, journal, ops):
    """Works in a child process, and starts another after a sample that kills it."""
    before = journal.read()
    again = {key: verdict for key, verdict in before.items() if verdict.outcome in options.again}
    while True:
        done = {key: verdict for key, verdict in journal.read().items() if again.get(key) != verdict}
        running = multiprocessing.RawArray("c", 256)
        worker = multiprocessing.get_context("fork").Process(
            target=work, args=(options, journal, done, set(again), ops, running)
        )
        worker.start()
        worker.join()
        if worker.exitcode == 0:
            return
        if worker.exitcode > 0 or not running.value:
            raise SystemExit("the worker failed outside any sample")
        key, cause = running.value.decode(), signal.Signals(-worker.exitcode).name
        journal.add(key, Verdict("crashed", cause))
        print(key, "crashed", cause, sep="  ", flush=True)
        again.pop(key, None)


def in_parallel(options, journal, ops):
    shares = (ops[first :: options.jobs] for first in range(options.jobs))
    context = multiprocessing.get_context("fork")
    supervisors = [context.Process(target=supervise, args=(options, journal, share)) for share in shares]
    for supervisor in supervisors:
        supervisor.start()
    for supervisor in supervisors:
        supervisor.join()
    if any(supervisor.exitcode for supervisor in supervisors):
        raise SystemExit("the run is incomplete")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="operators, as OpInfo names them; all by default")
    parser.add_argument("--route", choices=ROUTES, default="dynamic")
    parser.add_argument("--cap", type=int, help="the most compilations for each operator and dtype")
    parser.add_argument("--choose", type=int, help="run only this many operators, the same ones each time")
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=list(DTYPES))
    parser.add_argument("--no-gradients", action="store_true", help="which halves the time")
    parser.add_argument("--jobs", type=int, default=1, help="how many processes share the operators")
    parser.add_argument("--journal", type=Path, default=Path("build/opinfo.jsonl"))
    parser.add_argument("--again", nargs="+", choices=OUTCOMES, default=[], help="outcomes to run again")
    options = parser.parse_args()
    ops = [op for op in operators() if not options.names or {op.name, op.full_name} & set(options.names)]
    if unknown := set(options.names) - {name for op in ops for name in (op.name, op.full_name)}:
        parser.error(f"OpInfo has no operator named {', '.join(sorted(unknown))}")
    if options.choose is not None:
        ops = sorted(ops, key=lambda op: zlib.crc32(op.full_name.encode()))[: options.choose]

    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(1)  # Eager then orders duplicate writes, and forking is safe.
    torch._dynamo.config.run_gc_after_compile = False
    gc.freeze()
    gc.set_threshold(50_000)
    options.journal.parent.mkdir(parents=True, exist_ok=True)
    journal = Journal(options.journal, options.route)
    # Dynamo flushes the processor's caches to time each new guard, for a log line: an eighth of the run.
    untimed_guards = mock.patch("torch._dynamo.guards.profile_guard_manager", lambda *_: 0.0)
    with seeded_from_outside(), untimed_guards:
        in_parallel(options, journal, ops)

    names = {op.full_name for op in ops}
    verdicts = [verdict for key, verdict in journal.read().items() if key.split()[0] in names]
    counts = collections.Counter(verdict.outcome for verdict in verdicts)
    for outcome, meaning in OUTCOMES.items():
        print(f"{counts[outcome]:6}  {meaning}")
    print(f"{len(verdicts):6}  in all; float64 judged {sum(verdict.by_float64 for verdict in verdicts)}")
    return any(counts[fault] for fault in FAULTS)


if __name__ == "__main__":
    raise SystemExit(main())
