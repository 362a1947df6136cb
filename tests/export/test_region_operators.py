"""PyTorch's own tools treat an exported branch or loop as the higher-order operator that it is."""

import pytest
import torch
from export.harness import reloaded
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import latebind
from latebind._tracer.operators import BRANCH, LOOP


def model(x):
    rows = x.T @ x if x.sum() > 0 else x[x[:, 0] < 0]
    while x.abs().max() > 1:
        x = x / 2
    return rows.reshape(-1), x


CALLS = [
    torch.full((3, 2), 5.0),
    -torch.ones(3, 2),
    torch.zeros(3, 2),
    torch.tensor([[-9.0, 1], [1, 1], [1, 1]]),
]


@pytest.fixture(scope="module", params=["exported", "loaded"])
def run(request):
    program = latebind.export(model, (CALLS[0],))
    return (program if request.param == "exported" else reloaded(program)).module()


def test_fake_tensors_get_new_sizes_only_where_the_paths_differ(run):
    with FakeTensorMode(shape_env=ShapeEnv()):
        rows, x = run(torch.empty(3, 2))
    assert isinstance(rows.shape[0], torch.SymInt) and x.shape == (3, 2)


def test_make_fx_keeps_both_operators(run):
    traced = make_fx(lambda x: run(x), tracing_mode="fake")(CALLS[0])
    assert {BRANCH, LOOP} <= {node.target for node in traced.graph.nodes}
    assert_close(list(map(traced, CALLS)), list(map(model, CALLS)))


def test_the_path_that_ran_has_eagers_gradient(run):
    for x in CALLS:
        x = x.clone().requires_grad_()
        assert_close(*(torch.autograd.grad(sum(map(torch.sum, each(x))), x) for each in (run, model)))


def test_a_dispatch_mode_sees_the_calls_inside(run):
    counts = []
    for each in (run, model):
        with FlopCounterMode(display=False) as counter:
            each(CALLS[0])
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


def test_run_decompositions_keeps_both_operators():
    program = latebind.export(model, (CALLS[0],)).run_decompositions()
    assert {BRANCH, LOOP} <= {node.target for node in program.graph.nodes}
    assert_close(list(map(program.module(), CALLS)), list(map(model, CALLS)))
