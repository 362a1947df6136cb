"""Compiles a function that decides on data, and compares every call with eager, gradients included."""

import copy
import functools

import torch
from torch._dynamo.utils import counters
from torch.utils._pytree import tree_leaves, tree_map

from latebind import _pipeline
from latebind._options import Options
from latebind._registration import Backend
from latebind.lowering.tensor_ir import ir
from latebind.lowering.tensor_ir.interpreter import interpret
from support import runs_as_cpp


class Compiled:
    """Goes through `torch.compile`. The graphs run in the IR's interpreter, or as C++."""

    def __init__(self, model, fullgraph=True, **settings):
        self.programs = []
        counters.clear()
        self.backend = Backend(self._compile, Options())
        self.run = torch.compile(model, backend=self.backend, fullgraph=fullgraph, **settings)

    def _compile(self, graph, options, constant_inputs=()):
        if runs_as_cpp():
            run = _pipeline.compile_aten_graph(graph, options, constant_inputs=constant_inputs)
            self.programs.append(run.program)
            return run
        self.programs.append(_pipeline.plan(graph, constant_inputs))
        return functools.partial(interpret, self.programs[-1])

    def __call__(self, *args, **kwargs):
        return self.run(*args, **kwargs)

    @property
    def graphs(self):
        return counters["stats"]["unique_graphs"]

    def ops(self, kind):
        return [op for program in self.programs for op in ir.all_ops(program.body) if isinstance(op, kind)]


def observe(function, model, args):
    """The results, the arguments afterwards, and each gradient or None."""
    torch.manual_seed(0)
    leaves = tree_map(
        lambda x: x.detach().clone().requires_grad_(x.requires_grad) if torch.is_tensor(x) else x, args
    )
    given = tree_map(lambda x: x.clone() if torch.is_tensor(x) else x, leaves)  # A leaf cannot be written to.
    results = tree_leaves([function(*given), given])
    weights = [*model.parameters()] if isinstance(model, torch.nn.Module) else []
    sources = [x for x in (*tree_leaves(leaves), *weights) if torch.is_tensor(x) and x.requires_grad]
    # Whether a result has a gradient may depend on the path, so the loss is made to have one in any case.
    terms = [x.sin().sum() for x in results if torch.is_tensor(x) and x.requires_grad]
    gradients = (
        torch.autograd.grad(sum(terms), sources, allow_unused=True) if terms else [None] * len(sources)
    )
    buffers = [x.clone() for x in model.buffers()] if isinstance(model, torch.nn.Module) else []
    return {"results": results, "gradients": list(gradients), "buffers": buffers}


def check(model, calls, graphs=1, tolerance=1e-4, **settings):
    """One graph serves all the calls, with no fallback. A size of 0 or 1 takes another, as for Dynamo."""
    reference = copy.deepcopy(model)
    outcomes = [observe(reference, reference, args) for args in calls]
    compiled = Compiled(model, **{"dynamic": True, **settings})
    for args, expected in zip(calls, outcomes, strict=True):
        torch.testing.assert_close(observe(compiled, model, args), expected, rtol=tolerance, atol=tolerance)
    assert compiled.graphs == graphs
    assert not [(op.target, op.reason) for op in compiled.ops(ir.Fallback)]
    return compiled


def signed(*rows, width=3):
    """For each count of rows: one call with mixed signs, one all positive and one all negative."""
    values = (torch.randn(count, width) for count in rows)
    return [
        (x.clone().requires_grad_(),) for each in values for x in (each, each.abs() + 0.1, -each.abs() - 0.1)
    ]
