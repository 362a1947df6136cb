"""What forward saves for backward, and training under autocast."""

import pytest
import torch
import torch.nn.functional as F
from capture.harness import Compiled, check, keeping
from torch import nn
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols


def saved_tensors(compiled):
    """Those that are not inputs, which cost nothing to keep."""
    forward, backward = compiled.graphs
    inputs = {node.name for node in forward.graph.find_nodes(op="placeholder")}
    saved = [
        n
        for n in backward.graph.find_nodes(op="placeholder")
        if n.name not in inputs and "tangent" not in n.name
    ]
    return [node.meta["val"] for node in saved if isinstance(node.meta["val"], torch.Tensor)]


def test_a_masked_loss_saves_its_mask_and_nothing_compacted():
    def loss(predicted, measured):
        valid = measured > 0.5
        error = predicted[valid].log() - measured[valid].log()
        return (error.square().mean() - 0.8 * error.mean().square()).sqrt()

    calls = [(torch.rand(rows, 9) + 0.1, torch.rand(rows, 9)) for rows in (7, 4)]
    saved = saved_tensors(check(loss, calls, grad=True))
    assert [x.dtype for x in saved if x.dim()] == [torch.bool]


def test_the_mask_is_saved_or_the_indices_but_not_both():
    def loss(x):
        large = x.sin() > 0.2
        rows, columns = large.nonzero(as_tuple=True)
        return x[rows, columns].exp().sum() + (x * large).square().sum()

    saved = saved_tensors(check(loss, [(torch.randn(7, 5),)], grad=True))
    assert [x.dtype for x in saved] == [torch.bool]


def test_matrix_products_are_saved_but_not_their_selected_input():
    block = nn.Sequential(nn.Linear(6, 16), nn.GELU(), nn.Linear(16, 6))
    calls = [(torch.randn(9, 6), keeping(kept, 9)) for kept in (5, 0, 1)]
    compiled = check(lambda x, keep: block(x[keep]), calls, grad=True, weights=list(block.parameters()))
    assert [x.shape[1] for x in saved_tensors(compiled) if has_free_unbacked_symbols(x)] == [16]
    assert "addmm" not in compiled.operators()[1]


def test_random_draws_are_not_repeated():
    x, keep = (torch.rand(50) + 1).requires_grad_(), keeping(30, 50)
    result = Compiled(lambda x, keep: F.dropout(x[keep], 0.5) * x[keep]).call(x, keep)
    (grad,) = torch.autograd.grad(result.sum(), x)
    torch.testing.assert_close(grad[keep], 2 * result / x[keep])


@pytest.mark.parametrize("counter_has_gradient", [False, True])
def test_backward_sees_an_overwritten_input_as_it_was(counter_has_gradient):
    def step(x, counter):
        result = x * counter.sin()[1:].sum() * counter.clone()
        counter.add_(x if counter_has_gradient else 1)
        return result

    found = []
    for function in (Compiled(step).call, step):
        x = torch.arange(4.0).requires_grad_()
        counter = torch.ones(4)
        result = function(x, counter)
        found.append([result, counter, *torch.autograd.grad(result.sum(), x)])
    torch.testing.assert_close(*found)


def test_autocast_to_bfloat16():
    linear, norm = nn.Linear(8, 8), nn.BatchNorm1d(8)

    def attend(x, keep, offsets):
        hidden = norm(linear(x[keep]))[None, None]
        rows = (
            linear(torch.nested.nested_tensor_from_jagged(x, offsets)).unflatten(-1, (1, 8)).transpose(1, 2)
        )
        jagged = F.scaled_dot_product_attention(rows, rows, rows).transpose(1, 2)
        return F.scaled_dot_product_attention(hidden, hidden, hidden), jagged.values()

    calls = [(torch.randn(9, 8), keeping(kept, 9), torch.tensor([0, 4, 9])) for kept in (7, 5)]
    with torch.autocast("cpu", torch.bfloat16):
        check(attend, calls, grad=True, tolerance=0.1)  # a few steps of bfloat16, through a batch norm


ROWS_FROM_A_COUNT = {
    "remainder": lambda x, count: x[: count % 5],
    "rest": lambda x, count: x[count:],
    "one_more": lambda x, count: x[: count % 4 + 1],
}


@pytest.mark.parametrize("scan", [torch.cumsum, torch.logcumsumexp, torch.cummax, torch.cummin])
@pytest.mark.parametrize("rows", ROWS_FROM_A_COUNT)
def test_a_gradient_takes_no_shortcut_that_is_for_no_rows_or_one(rows, scan):
    def scanned(x, keep):
        result = scan(ROWS_FROM_A_COUNT[rows](x, keep.sum().item()), 0)
        return result if isinstance(result, torch.Tensor) else result.values

    check(scanned, [(torch.randn(6, 3), keeping(kept, 6)) for kept in (3, 0, 1, 5, 6)], grad=True)
