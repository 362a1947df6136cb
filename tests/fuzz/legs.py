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
from torch._dynamo.exc import FailOnRecompileLimitHit, TorchRuntimeError, Unsupported
from torch.nn.attention import SDPBackend, sdpa_kernel

import latebind
from latebind import _pipeline
from latebind._export.flatten import State, UserInput, flatten_program
from latebind._options import Options
from latebind._registration import Backend, compile_afresh
from latebind.codegen.cpp import print_program
from latebind.lowering.tensor_ir.interpreter import interpret
from support import attempt, dense_leaves, is_compilers_error

LEGS = ("module", "interpreter", "cpu", "triton")
_BAD_DATA = (RuntimeError, IndexError, ValueError, ArithmeticError)
_TOLERANCE = 2e-4


class Mismatch(Exception):
    """A call gave results that eager does not."""


@dataclass
class Outcome:
    seed: int
    calls: Counter = field(default_factory=Counter)  # by leg: how many gave eager's results
    faults: list = field(default_factory=list)
    refusal: str = ""
    is_wrong: bool = False

    @property
    def verdict(self):
        if self.faults:
            return "wrong" if self.is_wrong else "crashed"
        if self.refusal:
            return "refused"
        return "right" if self.calls else "untested"


@contextlib.contextmanager
def _threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


class _SavesOperands(torch.autograd.Function):
    """`torch.cond` saves its operands, so it has no gradient once one has been overwritten."""

    @staticmethod
    def forward(context, result, *operands):
        context.save_for_backward(*operands)
        return result.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient, *(None for _ in context.saved_tensors)


def _plain_cond(test, then, otherwise, operands):
    """PyTorch's own compiles its branches, even in eager."""
    return _SavesOperands.apply((then if test else otherwise)(*operands), *operands)


class Trial:
    """One program on its way through the legs. `compile` leaves the C++ to be built in `sources`."""

    def __init__(self, program, folder):
        self.program, self.function, self.calls = program, program.function(folder), program.calls()
        self.folder, self.outcome, self.expected, self.sources = folder, Outcome(program.seed), {}, []

    @contextlib.contextmanager
    def stage(self, name):
        try:
            yield
        except Exception as error:
            self.outcome.is_wrong |= isinstance(error, Mismatch)
            lines = traceback.format_exception(getattr(error, "inner_exception", error))
            shown = str(error) if isinstance(error, Mismatch) else "".join(lines[-3:])[-1500:]
            self.outcome.faults.append(f"{name}: {shown}")

    def observed(self, function, args):
        torch.default_generator.manual_seed(0)
        return attempt(function, args)

    def eager(self, name):
        if name not in self.expected:
            self.expected[name] = self.in_eager(self.calls[name])
        return self.expected[name]

    def in_eager(self, args):
        # With more threads, eager's duplicate writes race.
        with _threads(1), mock.patch.object(torch, "cond", _plain_cond):
            return self.observed(self.function, args)

    def assert_close(self, actual, expected):
        torch.testing.assert_close(actual, expected, rtol=_TOLERANCE, atol=_TOLERANCE, equal_nan=True)

    def compare(self, leg, function, names, threads=1):
        for name in names:
            args = self.calls[name]
            shown = [x.tolist() if x.dim() == 1 else tuple(x.shape) for x in args]
            with self.stage(f"{leg}, {name} {shown}"):
                expected = self.eager(name)
                with _threads(threads):
                    actual = self.observed(function, args)
                self.check(actual, expected, args)
                self.outcome.calls[leg] += not isinstance(expected, Exception)
            # Eager keeps what a failed call wrote before it failed, and a compiled program does not.
            if isinstance(self.expected.get(name), Exception) and "self.total" in self.program.source:
                break
        self.outcome.calls = +self.outcome.calls

    def check(self, actual, expected, args):
        if isinstance(expected, Exception) and not isinstance(expected, _BAD_DATA):
            raise expected  # The grammar's fault, or export has left something in the program's objects.
        if isinstance(actual, Exception):
            rejects_data = isinstance(actual, _BAD_DATA) and not is_compilers_error(actual)
            if not (rejects_data and isinstance(expected, Exception)):
                raise actual
        elif isinstance(expected, Exception):
            raise Mismatch(f"only eager raises {expected!r}")
        else:
            try:
                self.assert_close(actual, expected)
            except AssertionError as error:
                raise Mismatch(str(error)) from None

    def torch_compile(self):
        """As users run it: through Dynamo, and built with the usual flags."""
        compiled = compile_afresh(self.program.function(self.folder), Options(), _pipeline.compile_aten_graph)
        # Dynamo compiles again for inputs of size 0 or 1.
        names = [name for name, args in self.calls.items() if all(len(x) > 1 for x in args)]
        self.function, self.expected = self.program.function(self.folder), {}
        self.compare("torch.compile", compiled, names, 2)


class ExportTrial(Trial):
    def compile(self):
        with self.stage("compiling"):
            args, shapes = tuple(x.clone() for x in self.calls["ordinary"]), self.program.dynamic_shapes()
            try:
                # Export's own check would turn a wrong result into a refusal.
                self.exported = latebind.export(self.function, args, None, shapes, check=False)
            except latebind.CaptureError as error:
                self.outcome.refusal = str(error)
                return
            except _BAD_DATA as error:
                if repr(error) != repr(self.eager("ordinary")):
                    raise
                return  # The program raises on every path, and export raised what eager does.
            self.flat = flatten_program(self.exported)
            self.planned = _pipeline.plan(self.flat.graph, ())
            self.code = print_program(self.planned)
            self.sources.append(self.code.source)

    def called(self, run):
        """`run` with the program's weights, and with a new copy of its state."""
        held = [None if isinstance(each, UserInput) else each.tensor for each in self.flat.inputs]
        kinds = self.flat.inputs
        held = [x.clone() if isinstance(each, State) else x for each, x in zip(kinds, held, strict=True)]
        return lambda *args: run(
            [args[each.leaf] if x is None else x for each, x in zip(kinds, held, strict=True)]
        )

    def run(self, legs, bundle):
        small = ("ordinary", *self.program.edges)
        if "interpreter" in legs:
            self.compare("interpreter", self.called(functools.partial(interpret, self.planned)), small)
        if "cpu" in legs:
            with self.stage("building"):
                run = functools.partial((bundle or Bundle(self.sources)).run, self.planned, self.code)
                self.compare("cpu", self.called(run), self.calls, 2)
        if "triton" in legs and self.program.kind != "python":
            with self.stage("compiling for triton"), mock.patch.dict(os.environ, TRITON_INTERPRET="1"):
                run = _pipeline.compile_aten_graph(self.flat.graph, Options(target="triton"))
                edge = self.program.edges[self.program.seed % len(self.program.edges)]
                self.compare("triton", self.called(run), ("ordinary", edge))
        if "module" in legs and self.program.kind == "python":  # Last, as it changes the program's state.
            with self.stage("making the module"):
                self.compare("module", self.exported.module(), small)


class GradientTrial(Trial):
    """Goes through `torch.compile`, whose forward and backward graphs both run on each leg."""

    # Dynamo would compile again for the others, which have inputs of size 0 or 1.
    _SMALL = ("ordinary", "all low", "all high")

    def compile(self):
        """Dynamo compiles as it runs, so this is the interpreter's leg too."""
        self.execute = lambda planned, code, arguments: interpret(planned, arguments)
        self.compiled = compile_afresh(self.function, Options(), self.compile_graph)
        self.compare("interpreter", self.compiled, self._SMALL, 2)  # Dynamo guards on the threads.

    def compile_graph(self, graph, options, constant_inputs=()):
        planned = _pipeline.plan(graph, constant_inputs)
        code = print_program(planned)
        self.sources.append(code.source)
        return lambda arguments: self.execute(planned, code, arguments)

    def run(self, legs, bundle):
        if "cpu" in legs:
            self.execute = functools.partial(_natively, bundle)
            self.compare("cpu", self.compiled, (*self._SMALL, "several blocks"), 2)

    def observed(self, function, args):
        observed = super().observed(functools.partial(_with_gradients, function), args)
        # The arguments that follow are copies which the program never sees.
        return observed if isinstance(observed, Exception) else observed[: -len(args)]

    def check(self, actual, expected, args):
        if _has_overwritten_what_it_saved(expected):
            return
        try:
            super().check(actual, expected, args)
        except Mismatch:
            if isinstance(expected, Exception):
                raise
            # It may be eager that is off: its float32 where terms cancel, or its fused attention's
            # gradient where a finite mask hides every key.
            with sdpa_kernel(SDPBackend.MATH):
                exact = self.in_eager([x.to(self.program.widest_dtype) for x in args])
            super().check(actual, [x.to(like.dtype) for x, like in zip(exact, expected, strict=True)], args)

    def assert_close(self, actual, expected):
        """A gradient sums terms that may cancel, so its error is relative to its largest element."""
        super().assert_close(actual[:-2], expected[:-2])
        for ours, eagers in zip(actual[-2:], expected[-2:], strict=True):
            scale = max([1.0, *eagers.nan_to_num(0, 0, 0).abs().flatten().tolist()])
            super().assert_close(ours / scale, eagers / scale)


class WholeFrameTrial(GradientTrial):
    """A Python program under `torch.compile(fullgraph=True)`. The model and eager's copy keep their state."""

    def compile(self):
        self.execute = lambda planned, code, arguments: interpret(planned, arguments)
        model = self.program.function(self.folder)
        compiled = torch.compile(
            model, backend=Backend(self.compile_graph, Options()), fullgraph=True, dynamic=True
        )
        self.compiled = functools.partial(_with_weights_gradient, compiled)
        self.function = functools.partial(_with_weights_gradient, self.function)
        # Each of the first two takes a compilation of its own.
        self.names = ("ordinary", *self.program.edges[2:], self.program.edges[self.program.seed % 2])
        self.compare("interpreter", self.compiled, self.names, 2)

    def assert_close(self, actual, expected):
        """A list of unknown length is one tensor, so a dropped item gets zeros where eager has None."""
        if "rows" in self.program.source:
            pairs = zip(actual, expected, strict=True)
            expected = [torch.zeros_like(x) if x.dim() > y.dim() and y.isnan().all() else y for x, y in pairs]
        Trial.assert_close(self, actual, expected)

    def run(self, legs, bundle):
        has_failed = any(isinstance(each, Exception) for each in self.expected.values())
        if "cpu" in legs and not (self.outcome.refusal or has_failed):
            self.expected.clear()
            self.execute = functools.partial(_natively, bundle)
            self.compare("cpu", self.compiled, self.names, 2)

    def observed(self, function, args):
        return None if self.outcome.refusal else Trial.observed(self, function, args)

    def check(self, actual, expected, args):
        # Dynamo reports as its own the error of a line that fails for all data.
        always_fails = isinstance(actual, TorchRuntimeError) and isinstance(expected, Exception)
        if always_fails or isinstance(actual, latebind.CaptureError | Unsupported | FailOnRecompileLimitHit):
            self.outcome.refusal = str(actual)
        elif not (self.outcome.refusal or _has_overwritten_what_it_saved(expected)):
            Trial.check(self, actual, expected, args)


def _has_overwritten_what_it_saved(expected):
    """Eager then has no gradient. A compiled graph may have saved less."""
    return isinstance(expected, RuntimeError) and "modified by an inplace" in str(expected)


def _natively(bundle, planned, code, arguments):
    # A call that takes a new path compiles more.
    built = bundle if bundle and code.source in bundle.numbers else Bundle([code.source])
    return built.run(planned, code, arguments)


@torch.enable_grad()
def _with_weights_gradient(model, x, y):
    """The results, and the gradients of `x` and of the weight. NaN stands for one that does not exist."""
    sources = [x.detach().requires_grad_(), model.weight]
    try:
        results = dense_leaves([model(given := sources[0].clone(), y), given])
    finally:
        for name, buffer in model.named_buffers():
            model.get_submodule(name.rpartition(".")[0]).register_buffer(
                name.rpartition(".")[2], buffer.detach()
            )
    weighted = [x.flatten() * (torch.arange(x.numel()) % 5 - 2) for x in results if x.requires_grad]
    gradients = torch.autograd.grad(sum(x.sum() for x in weighted), sources, allow_unused=True)
    return [torch.tensor(torch.nan) if x is None else x.detach() for x in (*results, *gradients)]


@torch.enable_grad()
def _with_gradients(function, *args):
    """The results, the arguments afterwards, and their gradients for a loss with small integer weights."""
    leaves = [x.detach().requires_grad_() for x in args]
    given = [x.clone() for x in leaves]  # A leaf cannot be written to.
    results = dense_leaves([function(*given), given])
    weighted = [x.flatten() * (torch.arange(x.numel()) % 5 - 2) for x in results if x.requires_grad]
    gradients = torch.autograd.grad(sum(x.sum() for x in weighted), leaves, materialize_grads=True)
    return [x.detach() for x in (*results, *gradients)]


def run_batch(programs, folder, legs=LEGS, starting=lambda seed: None):
    """Yields the outcome of each program. `starting` hears whose work comes next, in case it crashes."""
    kinds = {"gradients": GradientTrial, "row_gradients": GradientTrial, "compiled": WholeFrameTrial}
    trials = [kinds.get(each.kind, ExportTrial)(each, folder) for each in programs]
    for trial in trials:
        starting(trial.program.seed)
        trial.compile()
    sources = [source for trial in trials for source in trial.sources]
    bundle = None
    with contextlib.suppress(latebind.CompileError):  # Each is then built alone, to find the culprit.
        bundle = Bundle(sources) if sources and "cpu" in legs else None
    for trial in trials:
        starting(trial.program.seed)
        if trial.sources:
            trial.run(legs, bundle)
        if "torch.compile" in legs:
            trial.torch_compile()
        trial.expected.clear()
        yield trial.outcome
    torch._dynamo.reset()
