"""Runs PyTorch's OpInfo samples through the rules and the interpreter, and compares them with eager.

    python tests/operators/opinfo.py [--samples N] [--static] [--dtypes float32,int64,bool] [names...]

Samples are traced with `make_fx` and our decompositions, which is many times faster than Dynamo.
"""

import argparse
import collections
import random
import traceback
import warnings

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_flatten, tree_leaves

from latebind._capture.decompositions import decomposition_table
from latebind.lowering import ir
from latebind.lowering.boundary import lower_graph
from latebind.lowering.interpreter import interpret
from latebind.lowering.registry import native_operators
from latebind.lowering.verifier import verify

FAULTS = ("wrong", "crashed")
SEED = 42  # which OpInfo sets itself before it calls a random operator
# Which of several equal elements these choose is unspecified, so only their values are compared.
BREAK_TIES_FREELY = ("topk", "kthvalue", "mode")


def operators():
    from torch.testing._internal.common_methods_invocations import op_db

    # Results of these are uninitialised memory.
    return [op for op in op_db if not op.has_nondeterministic_output]


def _ramp(like):
    """A gradient that differs from element to element."""
    return (torch.arange(like.numel()) % 5 - 1.5).view(like.shape).to(like.dtype)


def _as_function(op, sample, with_gradients):
    """The sample as a function of its tensors that returns a list of tensors."""
    leaves, structure = tree_flatten((sample.input, sample.args, sample.kwargs))
    places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]

    def function(*tensors):
        given = dict(zip(places, tensors, strict=True))
        first, args, kwargs = structure.unflatten(
            [given.get(place, leaf) for place, leaf in enumerate(leaves)]
        )
        results = [x for x in tree_leaves(op(first, *args, **kwargs)) if isinstance(x, torch.Tensor)]
        if op.name in BREAK_TIES_FREELY and not first.is_floating_point():
            return results[:1]
        outputs, inputs = ([x for x in xs if x.requires_grad] for xs in (results, tensors))
        if with_gradients and outputs and inputs:
            seeds = [_ramp(x) for x in outputs]
            results += [
                x for x in torch.autograd.grad(outputs, inputs, seeds, allow_unused=True) if x is not None
            ]
        return results

    return function, [leaves[place] for place in places]


def _trace(function, tensors, mode):
    table = decomposition_table(native_operators())
    with torch._dispatch.python.enable_python_dispatcher():
        graph = make_fx(function, table, tracing_mode=mode, _allow_non_fake_inputs=True)(*tensors)
        if any(getattr(getattr(n.target, "_schema", None), "is_mutable", False) for n in graph.graph.nodes):
            graph = make_fx(
                torch.func.functionalize(graph), table, tracing_mode=mode, _allow_non_fake_inputs=True
            )(*_copies(tensors))
    graph.graph.eliminate_dead_code()
    graph.recompile()
    return graph


def _difference(found, expected):
    """Rounding errors grow with a result's largest element, since sums cancel."""
    for number, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        inexact = theirs.is_floating_point() or theirs.is_complex()
        largest = theirs.abs().nan_to_num(0, 0, 0).max().item() if inexact and theirs.numel() else 0
        tolerances = {"rtol": 1e-4, "atol": 1e-5 * max(largest, 1)} if inexact else {}
        try:
            torch.testing.assert_close(ours, theirs, equal_nan=True, **tolerances)
        except AssertionError as error:
            return f"in result {number}: " + " ".join(str(error).split())
    return None


def _copies(tensors):
    return [x.detach().clone() for x in tensors]


def check(op, sample, mode="symbolic", run=interpret):
    """An outcome and its detail. A sample is "untraced" if its graph fails in ATen too."""
    function, tensors = _as_function(op, sample, op.supports_autograd)
    if any(x.layout != torch.strided for x in tensors):
        return "untraced", "sparse"
    tensors = [x.detach().clone().requires_grad_(x.requires_grad) for x in tensors]
    try:
        graph = _trace(function, tensors, mode)
        arguments = _copies(tensors)
        torch.manual_seed(SEED)
        reference = graph(*_copies(tensors))
        torch.manual_seed(SEED)
        expected = [x.detach() for x in function(*tensors)]
    except Exception as error:
        return "untraced", repr(error)[:200]
    try:
        program = lower_graph(graph)
        verify(program)
        torch.manual_seed(SEED)
        results = run(program, arguments)
    except Exception:
        return "crashed", traceback.format_exc(-3)
    if (difference := _difference(results, expected)) is not None:
        return "untraced" if _difference(list(reference), expected) else "wrong", difference
    fallbacks = {str(each.target) for each in ir.all_ops(program.body) if isinstance(each, ir.Fallback)}
    return "fallback" if fallbacks else "native", " ".join(sorted(fallbacks))


def samples_of(op, dtype, most):
    torch.manual_seed(0)
    differentiable = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    every = list(op.sample_inputs("cpu", dtype, requires_grad=differentiable))
    return random.Random(0).sample(every, min(most, len(every)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="operators whose names start like this; all by default")
    parser.add_argument("--samples", type=int, default=1000, help="the most for each operator and dtype")
    parser.add_argument("--static", action="store_true", help="trace with fixed shapes, which is faster")
    parser.add_argument("--dtypes", default="float32,int64,bool")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    totals = collections.Counter()
    for op in operators():
        if options.names and not op.full_name.startswith(tuple(options.names)):
            continue
        reported = set()
        for dtype in (getattr(torch, name) for name in options.dtypes.split(",")):
            for sample in samples_of(op, dtype, options.samples) if op.supports_dtype(dtype, "cpu") else ():
                outcome, detail = check(op, sample, "fake" if options.static else "symbolic")
                totals[outcome] += 1
                if outcome != "native" and outcome not in reported:
                    reported.add(outcome)
                    shown = sample.summary() if outcome in FAULTS else ""
                    print(op.full_name, dtype, outcome, detail, shown, flush=True)
    print(dict(totals))
    return any(totals[fault] for fault in FAULTS)


if __name__ == "__main__":
    raise SystemExit(main())
