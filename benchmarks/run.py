"""Measures each of latebind's routes on the CPU beside its peers, and gives tables and charts.

    python benchmarks/run.py [SUITE ...] [--only WORKLOAD ...] [--routes ROUTE ...] [--peers PEER ...]

first        time to the first result, with empty caches; without this suite the usual caches serve
inference    time and peak memory of a call
overhead     a call of x[x > 0].sum() on 16 elements
selectivity  masks that keep from 0.1% to all of the rows
size         inputs from a tenth to ten times the size
training     a forward and backward step
skew         a jagged batch with one huge row, beside an even one of the same total
applications pretrained models as packages
"""

from __future__ import annotations

import argparse
import contextlib
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import report
import results
import timing
from contender import Contender
from results import Row
from rivals import PEERS_OF, RIVALS
from suites import PROGRAMS, SUITES, Point, points_of
from timing import Failure, Worker
from workloads import WORKLOADS


@dataclass(frozen=True)
class Plan:
    suites: Sequence[str]
    routes: Sequence[str]
    peers: Sequence[str]
    rounds: int

    def lineups(self, name: str, point: Point) -> dict[str, list[str]]:
        """For each route that takes part: itself, then its peers."""
        peers = [peer for peer in self.peers if RIVALS[peer].can_run(PROGRAMS[name]) and not point.reference]
        routes = (route for route in point.routes if route in self.routes)
        return {route: [route, *(p for p in PEERS_OF[route] if p in peers)] for route in routes}


class Contest:
    """The rivals of one workload. Each compiles once, and its process serves every point."""

    def __init__(self, name: str, plan: Plan, cleanup: contextlib.ExitStack) -> None:
        self._name, self._plan, self._cleanup = name, plan, cleanup
        self._points = [point for point in points_of(name) if point.suite in plan.suites]
        self._is_cold = "first" in plan.suites and name in WORKLOADS
        self._scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        self._workers: dict[str, Worker] = {}
        self._first_seconds: dict[str, float] = {}
        self._failures: dict[str, str] = {}

    def rows(self) -> Iterator[Row]:
        if self._is_cold:
            first = Point("first", "", PROGRAMS[self._name].calls)
            self._start(first)
            yield from self._rows(first, self._first_seconds, {}, self._failures)
        for index, point in enumerate(self._points):
            ready, failures, input_bytes = self._start(point), dict(self._failures), 0
            for rival, worker in list(ready.items()):
                try:
                    input_bytes = worker.load(index)
                except Failure as failure:
                    failures[rival] = str(failure)
                    del ready[rival]
            seconds = timing.take_turns(ready, self._plan.rounds)
            peaks = {rival: ready[rival].peak_bytes() for rival in ready if not RIVALS[rival].keeps_an_arena}
            for row in self._rows(point, seconds, peaks, failures):
                row.input_bytes = input_bytes
                yield row

    def _start(self, point: Point) -> dict[str, Worker]:
        """The workers of those who take part in a point and can build the workload."""
        rivals = dict.fromkeys(
            rival for lineup in self._plan.lineups(self._name, point).values() for rival in lineup
        )
        for rival in rivals:
            if rival not in self._workers and rival not in self._failures:
                self._build(rival)
        return {rival: self._workers[rival] for rival in rivals if rival in self._workers}

    def _build(self, rival: str) -> None:
        folder, twin = self._scratch / rival, RIVALS[rival].stands_in_for
        folder.mkdir()
        caches = self._scratch / twin if twin and twin in self._workers else folder
        workload = PROGRAMS[self._name]
        worker = Worker(
            Contender(rival, workload, self._points, folder, caches if self._is_cold else None).prepare
        )
        self._cleanup.callback(worker.stop)
        try:
            worker.load(None)
            seconds = worker.seconds()
        except Failure as failure:
            self._failures[rival] = str(failure)
            return
        self._workers[rival] = worker
        if caches == folder and rival != "eager":
            self._first_seconds[rival] = seconds

    def _rows(
        self,
        point: Point,
        seconds: Mapping[str, float],
        peaks: Mapping[str, int],
        failures: Mapping[str, str],
    ) -> Iterator[Row]:
        for route, lineup in self._plan.lineups(self._name, point).items():
            columns = [{r: each[r] for r in lineup if r in each} for each in (seconds, peaks, failures)]
            yield Row(point.suite, route, self._name, point.label, *columns)


def _progress(row: Row) -> str:
    times = (f"{rival} {seconds * 1e3:.4f} ms" for rival, seconds in row.seconds.items())
    ratio = f"{row.speedup:.2f}x" if row.speedup else "-"
    line = f"{row.workload:22} {f'{row.suite} {row.label}':17} {ratio:>7}  {' | '.join(times)}"
    return "\n    ".join([line, *(f"{rival} fails: {why}" for rival, why in row.failures.items())])


def main() -> int:
    peers = [rival for rival in RIVALS if rival not in PEERS_OF]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("suites", nargs="*", default=SUITES, metavar="SUITE", help="default: all")
    parser.add_argument("--only", nargs="+", choices=PROGRAMS, default=list(PROGRAMS), metavar="WORKLOAD")
    parser.add_argument("--routes", nargs="+", choices=PEERS_OF, default=list(PEERS_OF))
    parser.add_argument("--peers", nargs="*", choices=peers, default=peers)
    parser.add_argument("--rounds", type=int, default=timing.ROUNDS)
    parser.add_argument("--results", type=Path, default=report.RESULTS, help="the file to add to")
    parser.add_argument("--docs", action="store_true", help="put the tables and charts into the manual")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"no such suite: {', '.join(sorted(unknown))}")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")

    plan, measured = Plan(options.suites, options.routes, options.peers, options.rounds), []
    for name in options.only:
        with contextlib.ExitStack() as cleanup:
            for row in Contest(name, plan, cleanup).rows():
                results.append(options.results, row)
                measured.append(row)
                print(_progress(row), file=sys.stderr, flush=True)
    report.show(measured, options.results.parent)
    if options.docs:
        report.publish(options.results)
    return int(any(row.route in row.failures for row in measured))


if __name__ == "__main__":
    sys.exit(main())
