"""Runs a function through latebind and compares every call with eager PyTorch."""

import copy

import torch
from torch.utils._pytree import tree_leaves, tree_map

from latebind._options import Options
from latebind._registration import compile_afresh
from latebind.lowering import ir
from latebind.lowering.boundary import lower_graph
from latebind.lowering.interpreter import interpret
from latebind.lowering.verifier import verify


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


def assert_agrees(compiled, function, calls, grad=False, **tolerances):
    """Each call gives eager's results, or raises where eager raises."""
    for args in calls:
        try:
            expected = observe(function, args, grad)
        except (RuntimeError, IndexError, ValueError):
            try:
                observe(compiled, args, grad)
            except (RuntimeError, IndexError, ValueError):
                continue
            raise AssertionError(f"eager raises for {args}, but the compiled function does not") from None
        torch.testing.assert_close(observe(compiled, args, grad), expected, equal_nan=True, **tolerances)
