"""Runs a function through latebind and compares every call with eager PyTorch."""

import contextlib
import copy
import os
import warnings
from unittest import mock

import torch
from torch._dynamo.exc import TorchDynamoException
from torch.utils._pytree import tree_leaves, tree_map

from latebind._options import Options
from latebind._registration import compile_afresh
from latebind.codegen.loops import verifier as loop_verifier
from latebind.codegen.schedule.host import HostScheduler
from latebind.lowering.errors import CompileError
from latebind.lowering.frontend.whole_graph import lower_graph
from latebind.lowering.passes import Pass
from latebind.lowering.tensor_ir import ir
from latebind.lowering.tensor_ir.interpreter import interpret
from latebind.lowering.tensor_ir.verifier import InvalidProgram, verify

# The warning of a frame that latebind gave up on. Its results are eager's, so no comparison would fail.
RUNS_IN_EAGER = "(?s)latebind.*runs in eager"


def runs_as_cpp():
    """Whether the harnesses of capture and export build their graphs, as `--as-cpp` asks for some tests."""
    return os.environ.get("LATEBIND_TEST_COMPILER") == "native"


class Interpreted:
    """Compiles `function` to IR and runs that in the reference interpreter."""

    def __init__(self, function, transform=lambda program: None):
        self.programs = []

        def compiler(graph, options, constant_inputs=()):
            program = lower_graph(graph, constant_inputs)
            verify(program)
            transform(program)
            verify(program)
            self.programs.append(program)

            def run(arguments):
                return interpret(program, arguments)

            run._boxed_call = True
            return run

        self.compiled = compile_afresh(function, Options(), compiler)

    def __call__(self, *args):
        return self.compiled(*args)

    @property
    def fallbacks(self):
        ops = (op for program in self.programs for op in ir.all_ops(program.body))
        return [str(op.target) for op in ops if isinstance(op, ir.Fallback)]


def dense_leaves(tree):
    leaves = [leaf for leaf in tree_leaves(tree) if leaf is not None]
    parts = [(x.values(), x.offsets()) if getattr(x, "is_nested", False) else (x,) for x in leaves]
    return [torch.as_tensor(part) for group in parts for part in group]


def observe(function, args, grad=False):
    """The results, the arguments afterwards and, if asked, the gradients of the floating-point ones."""
    args = tree_map(
        lambda x: copy.deepcopy(x) if isinstance(x, torch.Tensor) and not x.is_nested else x, args
    )
    if not grad:
        with torch.no_grad():
            return dense_leaves([function(*args), args])
    leaves = [x.requires_grad_() for x in dense_leaves(args) if x.is_floating_point()]
    results = dense_leaves(function(*args))
    loss = sum(result.sin().sum() for result in results if result.requires_grad)
    return [*results, *torch.autograd.grad(loss, leaves, allow_unused=True, materialize_grads=True)]


def attempt(function, args, grad=False):
    """What `observe` gives, or the error that the call raised."""
    try:
        return observe(function, args, grad)
    except Exception as error:
        return error


@contextlib.contextmanager
def eager_warnings():
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield messages
    messages += [str(each.message) for each in caught if "runs in eager" in str(each.message)]


def is_compilers_error(error):
    """Whether compiling failed, or fell back to eager. Most of those errors are `RuntimeError`s too."""
    is_invalid = isinstance(error, InvalidProgram | loop_verifier.InvalidLoops)
    return is_invalid or isinstance(error, CompileError | TorchDynamoException | Warning)


def is_same_error(actual, expected):
    """Whether an `except` for eager's error catches it.

    The one exception: export turns the model's own `raise` into a `RuntimeError` that names the type.
    """
    if is_compilers_error(actual):
        return False
    names_it = type(actual) is RuntimeError and f"{type(expected).__name__}: " in str(actual)
    return isinstance(actual, type(expected)) or names_it


def assert_same_outcome(actual, expected, **tolerances):
    """Compares two results of `attempt`."""
    if not isinstance(expected, Exception):
        if isinstance(actual, Exception):
            raise actual
        torch.testing.assert_close(actual, expected, equal_nan=True, **tolerances)
    elif not isinstance(actual, Exception):
        raise AssertionError(f"eager raises {expected!r}, but the compiled function does not") from expected
    elif not is_same_error(actual, expected):
        raise AssertionError(f"eager raises {expected!r}, but the compiled function {actual!r}") from actual


def assert_agrees(compiled, function, calls, grad=False, **tolerances):
    """Each call gives eager's results, or raises eager's type of error. At least one must give results."""
    errors = []
    for args in calls:
        expected = attempt(function, args, grad)
        assert_same_outcome(attempt(compiled, args, grad), expected, **tolerances)
        errors.append(expected if isinstance(expected, Exception) else None)
    assert None in errors, f"no call succeeds, so nothing was compared: {errors}"


def verifying_every_pass():
    """A patch under which the verifier runs after each pass."""
    run = Pass.run

    def run_and_verify(self, program, after):
        changed = run(self, program, after)
        try:
            verify(program)
        except InvalidProgram as error:
            error.add_note(f"after the pass {self.name}")
            raise
        return changed

    return mock.patch.object(Pass, "run", run_and_verify)


def verifying_every_schedule():
    """A patch under which the verifier runs on the loop IR of each program, for either target."""
    schedule = HostScheduler.schedule

    def schedule_and_verify(self):
        module = schedule(self)
        loop_verifier.verify(module)
        return module

    return mock.patch.object(HostScheduler, "schedule", schedule_and_verify)
