"""Gives each sample an outcome."""

import functools
import traceback
from dataclasses import dataclass

import torch
from operators.opinfo.bundle import Bundle
from operators.opinfo.comparison import difference
from operators.opinfo.routes import Engine

from latebind.lowering.errors import CompileError

OUTCOMES = {
    "native": "right, natively",
    "fallback": "right, through a fallback",
    "refused": "refused by PyTorch's own tracing",
    "mistraced": "changed by PyTorch's own tracing",
    "eager raises": "eager raises, and so does latebind",
    "wrong": "wrong",
    "crashed": "crashed",
}
FAULTS = ("wrong", "crashed")
_PROGRAMS_IN_A_BUNDLE = 60


@dataclass(frozen=True)
class Verdict:
    outcome: str
    detail: str = ""
    by_float64: bool = False  # beyond the tolerance from eager, but as near the truth


class Checker:
    """Runs samples in the interpreter at once, and as C++ when a bundle is full or at `flush`."""

    def __init__(self, route, report, starting=lambda sample: None):
        self.route, self.report, self.starting = route, report, starting
        self.engine, self.waiting = Engine(route.builds), []

    def check(self, samples, compilations):
        """The samples of one operator and dtype. Past the first `compilations`, none is compiled for."""
        route = self.route(samples[0].op, self.engine)
        for place, sample in enumerate(samples if route.builds else samples[:compilations]):
            may_compile = place < compilations
            self.starting(sample)
            verdict = _attempt(functools.partial(self._judge, sample, route, may_compile))
            if isinstance(verdict, Exception):
                verdict = Verdict("crashed", f"cannot be compared: {_describe(verdict)}")
            if verdict and route.builds and self.engine.ran and verdict.outcome in ("native", "fallback"):
                self.waiting.append((sample, route))
            elif verdict:
                self.report(sample, verdict)
            # Also within an operator: each of Dynamo's compilations walks through all its earlier ones.
            if len(self.engine.sources) >= _PROGRAMS_IN_A_BUNDLE and may_compile:
                self.flush()

    def flush(self):
        if self.waiting:
            try:
                self.engine.bundle = Bundle(self.engine.sources)
            except CompileError as error:
                for sample, _ in self.waiting:
                    self.report(sample, Verdict("crashed", f"its bundle does not build: {error}"))
                self.waiting = []
        for sample, route in self.waiting:
            self.starting(sample)
            verdict = self._judge(sample, route, may_compile=False, is_repeat=True)
            self.report(sample, verdict or Verdict("crashed", "its own guards refuse it"))
        self.engine.sources, self.engine.bundle, self.waiting = [], None, []
        torch.compiler.reset()

    def _judge(self, sample, route, may_compile, is_repeat=False):
        """None for a sample that would need a compilation and may not have one."""
        engine, where = self.engine, "C++" if is_repeat else "interpreter"
        engine.begin()
        found = _attempt(lambda: sample.observe(route.ours(sample, may_compile)))
        if not (may_compile or engine.ran):
            return None
        expected = _attempt(sample.eager)
        if isinstance(expected, Exception):
            outcome = "eager raises" if isinstance(found, Exception) else "wrong"
            return Verdict(outcome, f"eager raises {_describe(expected, 0)}")
        differs = None if isinstance(found, Exception) else difference(sample, found, expected)
        if not isinstance(found, Exception) and differs in (None, "rounding"):
            way = "fallback" if engine.fallbacks else "native"
            return Verdict(way, " ".join(sorted(engine.fallbacks)), differs is not None)
        if is_repeat or (differs is None and engine.was_reached and not engine.ran):
            return Verdict("wrong" if differs else "crashed", f"{where}: {differs or _describe(found)}")
        control = _attempt(lambda: sample.observe(route.pytorchs(sample)))
        if differs is None:
            if isinstance(control, Exception):
                return Verdict("refused", _describe(control, 0))
            return Verdict("crashed", f"{where}: {_describe(found)}")
        if isinstance(control, Exception) or difference(sample, control, expected) in (None, "rounding"):
            return Verdict("wrong", f"{where}: {differs}")
        return Verdict("mistraced", differs)


def _attempt(run):
    try:
        return run()
    except Exception as error:
        return error


def _describe(error, frames=3):
    error = getattr(error, "inner_exception", error)
    summary = " ".join(f"{type(error).__name__}: {error}".split())[:300]
    return "".join([summary, "\n", *traceback.format_tb(error.__traceback__, -frames)]) if frames else summary
