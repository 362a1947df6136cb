"""Compiles through capture and compares with eager.

The ATen graphs run in eager, so that these tests are fast and blame capture alone. Set
LATEBIND_TEST_COMPILER=native to send them through the real compiler instead.
"""

import os

import torch
from torch.fx import Interpreter
from torch.utils._pytree import tree_leaves

from latebind import _pipeline
from latebind._registration import Backend

aten = torch.ops.aten


class ShapeCheckingInterpreter(Interpreter):
    """Runs a graph as the compiler reads it: strides mean nothing, and traced shapes must hold."""

    def run(self, *args):
        self.symbols = {}
        self.extra_traceback = False
        return super().run(*args)

    def call_function(self, target, args, kwargs):
        if target in (aten.view.default, aten._unsafe_view.default):
            target = aten.reshape.default
        return super().call_function(target, args, kwargs)

    def get_attr(self, target, args, kwargs):
        value = super().get_attr(target, args, kwargs)
        if isinstance(value, torch.fx.GraphModule):
            return lambda *operands: ShapeCheckingInterpreter(value).run(*operands)
        return value

    def run_node(self, node):
        result = super().run_node(node)
        traced, actual = tree_leaves(node.meta.get("val")), tree_leaves(result)
        if node.op != "output" and len(traced) == len(actual):
            for fake, real in zip(traced, actual, strict=True):
                self.check(node, fake, real)
        return result

    def check(self, node, traced, actual):
        if isinstance(traced, torch.Tensor) and isinstance(actual, torch.Tensor):
            assert (traced.dim(), traced.dtype) == (actual.dim(), actual.dtype), node.format_node()
            for traced_size, size in zip(traced.shape, actual.shape, strict=True):
                self.check(node, traced_size, size)
        elif type(traced) is int:
            assert traced == actual, f"{node.format_node()} was traced as {traced} but is {actual}"
        elif isinstance(traced, torch.SymInt):
            if not isinstance(actual, int):  # the ragged size of a nested tensor
                return
            expr = traced.node.expr
            value = self.symbols.setdefault(expr, actual) if expr.is_Symbol else expr.subs(self.symbols)
            if isinstance(value, int) or value.is_number:
                assert value == actual, f"{node.format_node()} was traced as {expr} but is {actual}"


def run_in_eager(graph, options, *, constant_inputs=()):
    return lambda args: ShapeCheckingInterpreter(graph).run(*args)


class Compiled:
    """A function compiled as one graph, with the ATen graphs that capture produced for it."""

    def __init__(self, function, *, fullgraph=True, dynamic=True, options=None):
        torch.compiler.reset()
        self.eager, self.graphs, self.constant_inputs = function, [], []
        backend = Backend(self._compile)
        self.call = torch.compile(
            function, backend=backend, fullgraph=fullgraph, dynamic=dynamic, options=options
        )

    def _compile(self, graph, options, *, constant_inputs=()):
        self.graphs.append(graph)
        self.constant_inputs.append(constant_inputs)
        native = os.environ.get("LATEBIND_TEST_COMPILER") == "native"
        compiler = _pipeline.compile_aten_graph if native else run_in_eager
        return compiler(graph, options, constant_inputs=constant_inputs)
