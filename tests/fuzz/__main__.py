"""PYTHONPATH=tests python -m fuzz FIRST_SEED COUNT"""

import argparse
import gc
import multiprocessing
import os
import signal
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

from fuzz.legs import LEGS, Outcome, run_batch
from fuzz.random_programs import Program

_BATCH = 40
_MOST_CPU_SECONDS = 120  # for one program; then it counts as crashed


def _work(programs, legs, pipe, folder):
    def starting(seed):
        signal.setitimer(signal.ITIMER_PROF, _MOST_CPU_SECONDS)
        pipe.send(seed)

    warnings.simplefilter("ignore")
    gc.set_threshold(100_000)
    for first in range(0, len(programs), _BATCH):
        for outcome in run_batch(programs[first : first + _BATCH], folder, legs, starting):
            pipe.send(outcome)


def outcomes(programs, legs, folder):
    """Works in a child process, and starts another after a crash."""
    pending = {program.seed: program for program in programs}
    while pending:
        receiver, sender = multiprocessing.Pipe(duplex=False)
        arguments = (list(pending.values()), legs, sender, folder)
        worker = multiprocessing.get_context("fork").Process(target=_work, args=arguments, daemon=True)
        worker.start()
        sender.close()
        current = next(iter(pending))
        try:
            while True:
                if isinstance(message := receiver.recv(), Outcome):
                    yield pending.pop(message.seed), message
                else:
                    current = message
        except EOFError:
            worker.join()
        if pending:
            crashed = pending.pop(current if current in pending else next(iter(pending)))
            yield crashed, Outcome(crashed.seed, faults=[f"crashed with exit code {worker.exitcode}"])


def main():
    parser = argparse.ArgumentParser(description="Compares random programs with eager.")
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("count", type=int)
    parser.add_argument("--steps", type=int, default=3, help="the most steps in a program")
    parser.add_argument("--legs", nargs="+", choices=(*LEGS, "torch.compile"), default=LEGS)
    options = parser.parse_args()
    seeds = range(options.first, options.first + options.count)
    programs = [Program.from_seed(seed, options.steps) for seed in seeds]
    ran, calls, failed = Counter(), Counter(), 0
    with tempfile.TemporaryDirectory() as folder:
        for program, outcome in outcomes(programs, options.legs, Path(folder)):
            ran.update(outcome.calls.keys())
            calls.update(outcome.calls)
            if outcome.faults:
                failed += 1
                print(
                    program,
                    f"{len(outcome.faults)} faults; the first:",
                    outcome.faults[0],
                    sep="\n",
                    flush=True,
                )
    for leg in options.legs:
        print(f"{leg}: {ran[leg]} programs gave eager's results in {calls[leg]} calls")
    print(f"{len(programs) - failed} passed, {failed} failed, in {sum(os.times()[:4]):.0f} CPU-seconds")
    return failed > 0


if __name__ == "__main__":
    sys.exit(main())
