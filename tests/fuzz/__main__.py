"""PYTHONPATH=tests python -m fuzz FIRST_SEED COUNT"""

import argparse
import gc
import multiprocessing
import multiprocessing.connection
import os
import re
import signal
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

from fuzz.legs import LEGS, Outcome, run_batch
from fuzz.python_programs import PythonProgram
from fuzz.random_programs import Program
from fuzz.row_programs import RowProgram
from support import RUNS_IN_EAGER, verifying_every_pass, verifying_every_schedule

# A seed's kind is the one at its remainder.
_MIX = ("python", "tensors", "python", "gradients", "python")
_KINDS = {
    "python": PythonProgram,
    "compiled": PythonProgram,
    "tensors": Program,
    "gradients": Program,
    "rows": RowProgram,
    "row_gradients": RowProgram,
}
_VERDICTS = ("right", "refused", "untested", "wrong", "crashed")
_BATCH = 40
_MOST_CPU_SECONDS = 120  # for one program; then it counts as crashed


def _work(programs, legs, pipe, folder):
    def starting(seed):
        signal.setitimer(signal.ITIMER_PROF, _MOST_CPU_SECONDS)
        pipe.send(seed)

    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", RUNS_IN_EAGER)
    gc.freeze()
    gc.set_threshold(100_000)
    with verifying_every_pass(), verifying_every_schedule():
        for first in range(0, len(programs), _BATCH):
            for outcome in run_batch(programs[first : first + _BATCH], folder, legs, starting):
                pipe.send(outcome)


class Shard:
    """Some programs, and the child process that runs them. Another takes over after a crash."""

    def __init__(self, programs, legs, folder):
        self.pending, self.legs, self.folder = {program.seed: program for program in programs}, legs, folder
        self._start()

    def _start(self):
        self.pipe, sender = multiprocessing.Pipe(duplex=False)
        arguments = (list(self.pending.values()), self.legs, sender, self.folder)
        self.worker = multiprocessing.get_context("fork").Process(target=_work, args=arguments, daemon=True)
        self.worker.start()
        sender.close()
        self.current = None

    def receive(self):
        """A program and its outcome, if the next message ends one."""
        try:
            message = self.pipe.recv()
        except EOFError:
            self.worker.join()
            crashed = self.pending.pop(self.current, None) or self.pending.pop(next(iter(self.pending)))
            outcome = Outcome(crashed.seed, faults=[f"the process ended with status {self.worker.exitcode}"])
            if self.pending:
                self._start()
            return crashed, outcome
        if not isinstance(message, Outcome):
            self.current = message
            return None
        program = self.pending.pop(message.seed)
        if not self.pending:
            self.worker.join()
        return program, message


def outcomes(programs, legs, folder, jobs):
    shards = [Shard(programs[job::jobs], legs, folder) for job in range(min(jobs, len(programs)))]
    while busy := {shard.pipe: shard for shard in shards if shard.pending}:
        for pipe in multiprocessing.connection.wait(busy):
            if ended := busy[pipe].receive():
                yield ended


def program_for(seed, steps, kind=None):
    kind = kind or _MIX[seed % len(_MIX)]
    return _KINDS[kind].from_seed(seed, steps, kind)


def print_tally(results):
    refusals = Counter(
        re.sub(r"`.*?`|\S+\.py:\d+|\b\w?\d+\b", "_", o.refusal.split("\n")[0]) for _, o in results
    )
    for reason, count in refusals.most_common():
        if reason:
            print(f"{count:5} refused: {reason[:150]}")
    calls = sum((outcome.calls for _, outcome in results), Counter())
    print("calls that gave eager's results:", ", ".join(f"{leg} {count}" for leg, count in calls.items()))
    print(f"{'':13}", *(f"{heading:>9}" for heading in ("programs", *_VERDICTS)))
    for kind in (*_KINDS, "all"):
        verdicts = Counter(outcome.verdict for program, outcome in results if kind in (program.kind, "all"))
        print(f"{kind:13}", *(f"{n:9}" for n in (verdicts.total(), *(verdicts[each] for each in _VERDICTS))))
    print(f"{sum(os.times()[:4]):.0f} CPU-seconds")


def main():
    parser = argparse.ArgumentParser(description="Compares random programs with eager.")
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("count", type=int)
    parser.add_argument("--jobs", type=int, default=1, help="how many processes share the programs")
    parser.add_argument("--kind", choices=_KINDS, help="by default, the seed decides")
    parser.add_argument("--steps", type=int, default=3, help="the most steps in a program")
    parser.add_argument("--legs", nargs="+", choices=(*LEGS, "torch.compile"), default=LEGS)
    parser.add_argument("--show-refused", action="store_true", help="print the refused programs too")
    options = parser.parse_args()
    seeds = range(options.first, options.first + options.count)
    programs, results = [program_for(seed, options.steps, options.kind) for seed in seeds], []
    with tempfile.TemporaryDirectory() as folder:
        for program, outcome in outcomes(programs, options.legs, Path(folder), options.jobs):
            results.append((program, outcome))
            if outcome.faults:
                heading = f"{outcome.verdict}, with {len(outcome.faults)} faults; the first:"
                print(program, heading, outcome.faults[0], "", sep="\n", flush=True)
            elif outcome.refusal and options.show_refused:
                print(program, outcome.refusal, "", sep="\n", flush=True)
    print_tally(results)
    return any(outcome.faults for _, outcome in results)


if __name__ == "__main__":
    sys.exit(main())
