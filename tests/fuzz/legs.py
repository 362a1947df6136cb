"""Runs programs on each leg, and compares every call with eager."""

import contextlib
import functools
import os
import traceback
from collections import Counter
from dataclasses import dataclass, field
from unittest import mock

import torch
from operators.opinfo.bundle import Bundle

import latebind
from latebind import _pipeline
from latebind._export.flatten import flatten_program
from latebind._options import Options
from latebind._registration import compile_afresh
from latebind.codegen.cpp import print_program
from latebind.lowering.interpreter import interpret
from support import observe

LEGS = ("interpreter", "cpu", "triton")
_BAD_DATA = (RuntimeError, IndexError, ValueError)
_EDGES = ("no rows", "one row", "tiny", "all low", "all high")


@dataclass
class Outcome:
    seed: int
    calls: Counter = field(default_factory=Counter)  # by leg: how many gave eager's results
    faults: list = field(default_factory=list)


@contextlib.contextmanager
def _threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _plain_cond(test, then, otherwise, operands):
    """PyTorch's own compiles its branches, even in eager."""
    return (then if test else otherwise)(*operands)


def _observed(function, args, grad):
    """What `observe` gives, or the error that bad data raised."""
    torch.default_generator.manual_seed(0)
    try:
        return observe(function, args, grad)
    except _BAD_DATA as error:
        return error


class Trial:
    """One program on its way through the legs."""

    def __init__(self, program, folder):
        self.program, self.function, self.calls = program, program.function(folder), program.calls()
        self.outcome, self.expected = Outcome(program.seed), {}
        self.graph = self.planned = self.code = None

    @contextlib.contextmanager
    def stage(self, name):
        try:
            yield
        except Exception as error:
            lines = traceback.format_exception(getattr(error, "inner_exception", error))
            self.outcome.faults.append(f"{name}: {''.join(lines[-3:])[-1500:]}")

    def compare(self, leg, function, names, threads=1, grad=False):
        for name in names:
            args = self.calls[name]
            with self.stage(f"{leg}, {name} {[tuple(x.shape) for x in args]}"):
                if (name, grad) not in self.expected:
                    # With more threads, eager's duplicate writes race.
                    with _threads(1), mock.patch.object(torch, "cond", _plain_cond):
                        self.expected[name, grad] = _observed(self.function, args, grad)
                with _threads(threads):
                    actual, expected = _observed(function, args, grad), self.expected[name, grad]
                if isinstance(expected, Exception):
                    assert isinstance(actual, Exception), f"only eager raises {expected!r}"
                    continue
                if isinstance(actual, Exception):
                    raise actual
                torch.testing.assert_close(actual, expected, rtol=2e-4, atol=2e-4, equal_nan=True)
                self.outcome.calls[leg] += 1

    def export(self):
        with self.stage("compiling"):
            args = self.calls["ordinary"]
            flat = flatten_program(latebind.export(self.function, args, None, self.program.dynamic_shapes()))
            self.graph, self.weights = flat.graph, [flat.inputs[n].tensor for n in flat.constant_inputs]
            self.planned = _pipeline.plan_for_cpu(self.graph, ())
            self.code = print_program(self.planned)

    def _called(self, run):
        return lambda *args: run([*self.weights, *args])

    def interpreter(self):
        run = functools.partial(interpret, self.planned)
        self.compare("interpreter", self._called(run), ("ordinary", *_EDGES))

    def cpu(self, bundle):
        self.compare(
            "cpu", self._called(functools.partial(bundle.run, self.planned, self.code)), self.calls, 2
        )

    def triton(self):
        with self.stage("compiling for triton"), mock.patch.dict(os.environ, TRITON_INTERPRET="1"):
            run = _pipeline.compile_aten_graph(self.graph, Options(target="triton"))
            self.compare("triton", self._called(run), ("ordinary", _EDGES[self.program.seed % len(_EDGES)]))

    def torch_compile(self):
        """As users run it: through Dynamo, with gradients, and built with the usual flags."""
        compiled = compile_afresh(self.function, Options(), _pipeline.compile_aten_graph)
        # Dynamo compiles again for inputs of size 0 or 1.
        names = ("ordinary", "all low", "all high", "several blocks", "large")
        self.compare("torch.compile", compiled, names, 2)
        torch._dynamo.reset()


def run_batch(programs, folder, legs=LEGS, starting=lambda seed: None):
    """Yields the outcome of each program. `starting` hears whose work comes next, in case it crashes."""
    trials = [Trial(program, folder) for program in programs]
    for trial in trials:
        starting(trial.program.seed)
        trial.export()
    compiled = [trial for trial in trials if trial.code]
    bundle = None
    with contextlib.suppress(latebind.CompileError):  # Each is then built alone, to find the culprit.
        bundle = Bundle([trial.code.source for trial in compiled]) if compiled and "cpu" in legs else None
    for trial in trials:
        starting(trial.program.seed)
        if trial.code and "interpreter" in legs:
            trial.interpreter()
        if trial.code and "cpu" in legs:
            with trial.stage("building"):
                trial.cpu(bundle or Bundle([trial.code.source]))
        if trial.code and "triton" in legs:
            trial.triton()
        if "torch.compile" in legs:
            trial.torch_compile()
        trial.expected.clear()
        yield trial.outcome
