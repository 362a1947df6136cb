"""Compiles through capture and compares with eager.

The ATen graphs run in eager, so that these tests are fast and blame capture alone. pytest's `--as-cpp`
sends them through the real compiler instead.
"""

import torch
from torch.fx import Interpreter
from torch.utils._pytree import tree_leaves, tree_map

from latebind import _pipeline
from latebind._registration import Backend
from support import runs_as_cpp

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
        if (
            node.target is torch.ops.aten.native_dropout.default
        ):  # ATen gives an empty mask the input's dtype.
            result = result[0], result[1].bool()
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
        compiler = _pipeline.compile_aten_graph if runs_as_cpp() else run_in_eager
        return compiler(graph, options, constant_inputs=constant_inputs)

    def agrees(self, *args, grad=False, weights=(), tolerance=1e-4, reference=None):
        """The compiled call gives eager's results and leaves the inputs as eager does."""
        outcomes = []
        for function in (self.call, reference or self.eager):
            inputs = tree_map(lambda x: own_copy(x, grad), args)
            with torch.set_grad_enabled(grad):
                results = dense_parts(function(*inputs))
                leaves = [x for x in tree_leaves(inputs) if getattr(x, "requires_grad", False)]
                found = gradients(results, [*leaves, *weights]) if grad else []
            outcomes.append([*results, *dense_parts(inputs), *dense_parts(found)])
        torch.testing.assert_close(*outcomes, rtol=tolerance, atol=tolerance, equal_nan=True)

    def operators(self):
        """The names of the operators in each graph."""
        calls = ([n.target for n in graph.graph.nodes if n.op == "call_function"] for graph in self.graphs)
        return [{target.__name__.split(".")[0] for target in targets} for targets in calls]


def check(function, calls, *, grad=False, fullgraph=True, dynamic=True, **comparison):
    """All the calls agree with eager, from one compilation."""
    compiled = Compiled(function, fullgraph=fullgraph, dynamic=dynamic)
    for call in calls:
        compiled.agrees(*call, grad=grad, **comparison)
    assert len(compiled.graphs) == 1 + grad
    return compiled


def own_copy(x, grad):
    if not isinstance(x, torch.Tensor):
        return x
    if x.is_nested:
        values = own_copy(x.values(), False)
        bounds = {"min_seqlen": x._maybe_min_seqlen, "max_seqlen": x._maybe_max_seqlen}
        x = torch.nested.nested_tensor_from_jagged(values, x.offsets(), x.lengths(), x._ragged_idx, **bounds)
        return x.detach().requires_grad_(grad)
    return x.detach().clone().requires_grad_(grad and x.is_floating_point())


def dense_parts(results):
    parts = []
    for leaf in tree_leaves(results):
        is_nested = isinstance(leaf, torch.Tensor) and leaf.is_nested
        parts += [leaf.values(), leaf.offsets()] if is_nested else [torch.as_tensor(leaf)]
    return parts


def gradients(results, leaves):
    losses = [result.abs().sin().sum() for result in results if result.requires_grad]
    if not losses:
        return [torch.zeros_like(leaf) for leaf in leaves]
    return list(torch.autograd.grad(sum(losses), leaves, materialize_grads=True))


def keeping(kept, total):
    return torch.randperm(total) < kept
