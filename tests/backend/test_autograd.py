"""Backward through compiled code allows what it allows in eager."""

import pytest
import torch
import torch.nn.functional as F
from capture.harness import run_in_eager
from torch.testing import assert_close

import latebind
from latebind._registration import Backend
from latebind.lowering.passes import optimise
from latebind.lowering.tensor_ir import ir
from support import Interpreted, assert_agrees


def total_of_kept(x):
    return x[x > 0].sin().sum()


@pytest.mark.parametrize("option", ["retain_graph", "create_graph"])
def test_backward_can_run_twice(option):
    x = torch.randn(9, requires_grad=True)
    loss = torch.compile(total_of_kept, backend="latebind")(x)
    for _ in range(2):
        assert_close(torch.autograd.grad(loss, x, **{option: True}), torch.autograd.grad(total_of_kept(x), x))


def test_a_second_derivative_raises():
    x = torch.randn(9, requires_grad=True)
    loss = torch.compile(total_of_kept, backend="latebind")(x)
    (gradient,) = torch.autograd.grad(loss, x, create_graph=True)
    with pytest.raises(RuntimeError, match="double backward"):
        (gradient * x).sum().backward()


def lookups(table, ids):
    kept = ids[ids > 2]
    bags = F.embedding_bag(ids, table, torch.tensor([0, 1]), mode="mean", sparse=True)
    return F.embedding(kept, table, sparse=True).sin().sum() + bags.cos().sum()


def test_sparse_gradients_are_built_in_aten_and_reported():
    table = torch.randn(9, 4, requires_grad=True)
    fast = torch.compile(lookups, backend="latebind", fullgraph=True, dynamic=True)
    for ids in map(torch.tensor, ([1, 7, 7, 3], [0, 1], [0, 1, 5])):
        (ours,), (eagers,) = (torch.autograd.grad(each(table, ids), table) for each in (fast, lookups))
        assert ours.is_sparse
        assert_close(ours.to_dense(), eagers.to_dense())
    assert "it has a sparse tensor" in {
        each.detail for each in latebind.explain(lookups, table, ids).fallbacks
    }


def writes_input(x, w):
    hidden = x * 2
    torch._dynamo.graph_break()
    result = (hidden + 1).relu() @ w
    torch._dynamo.graph_break()
    hidden += 1
    return result + hidden


def writes_result(x, w):
    hidden = x @ w
    wave = (hidden * 2).sin()
    torch._dynamo.graph_break()
    return hidden.relu_() + wave


def writes_view_of_result(x, w):
    hidden = x @ w
    flat, wave = hidden.view(-1), (hidden * 2).sin()
    del hidden
    torch._dynamo.graph_break()
    return flat.relu_() + wave.flatten()


def writes_mask(x, w):
    mask = w > 0
    torch._dynamo.graph_break()
    kept = x[~mask].sin()
    torch._dynamo.graph_break()
    mask.zero_()
    return kept


def writes_input_inside(x, w):
    hidden = x * 2
    torch._dynamo.graph_break()
    kept = hidden[hidden.sum(1) > 0] % 8
    hidden.add_(kept.sum() % 4)
    return kept.sum() + hidden.clone().sin()


@pytest.mark.parametrize("backend", ["latebind", Backend(run_in_eager)], ids=["native", "captured"])
@pytest.mark.parametrize(
    "function", [writes_input, writes_result, writes_view_of_result, writes_mask, writes_input_inside]
)
def test_a_tensor_may_be_written_after_a_graph_break(function, backend):
    x, w = torch.randn(2, 4, 4).unbind()
    leaves = [x.requires_grad_(), w.requires_grad_()]
    ours, eagers = (
        torch.autograd.grad(each(x, w).sum(), leaves, materialize_grads=True)
        for each in (torch.compile(function, backend=backend), function)
    )
    assert_close(ours, eagers)


def test_a_write_to_a_view_of_a_saved_result_does_not_change_the_gradient():
    def probabilities(x):
        return x.softmax(1).flatten()

    x, weights = torch.randn(3, 4, requires_grad=True), torch.randn(12)
    result = torch.compile(probabilities, backend="latebind", fullgraph=True)(x)
    assert_close(*(torch.autograd.grad(y, x, weights) for y in (result.mul_(2), probabilities(x) * 2)))


def gathered_thrice(x, index):
    return x * x[index].sum(0) + x[index // 2].sin().sum(0) + x.index_select(0, index).cos().sum(0)


def test_the_gradients_of_several_gathers_are_scattered_into_one_tensor():
    compiled = Interpreted(gathered_thrice, optimise)
    calls = [
        (torch.randn(rows, 3), torch.randint(rows, (count,))) for rows, count in ((5, 9), (1, 1), (4, 0))
    ]
    assert_agrees(compiled, gathered_thrice, calls, grad=True)
    scatters = [op for op in compiled.programs[1].body.ops if isinstance(op, ir.Scatter)]
    assert len(scatters) == 3
    assert len({op.result.storage for op in scatters}) == 1
