"""Dense attention for inference, which is one routine on the CPU."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import latebind
from latebind import _pipeline
from latebind.lowering.frontend.whole_graph import lower_graph
from support import assert_agrees

attend = F.scaled_dot_product_attention


def variants(q, k, v, visible, bias):
    padding = visible[:, :, :1]
    lowest = torch.where(visible, 0, torch.finfo(q.dtype).min)
    return (
        attend(q, k, v, enable_gqa=True),
        attend(q, k, v, is_causal=True, scale=0.1, enable_gqa=True),
        attend(q[:, :2], k, v, visible),
        attend(q[:, :2], k, v, padding),
        attend(q[:, :2], k, v, lowest),
        attend(q[:, 0], k[:, 0], v[:, 0], bias.mT),
    )


def arguments(queries, keys):
    q = torch.randn(2, queries, 4, 8).transpose(1, 2)
    k, v = torch.randn(2, 2, 8, keys).mT, torch.randn(2, 2, keys, 5)
    visible = (torch.rand(2, 1, queries, keys) > 0.3) & (torch.arange(keys) < keys * 0.8)
    visible[0, :, :, :130] = False  # a whole block of keys, or all of them
    return q, k, v, visible, torch.randn(keys, queries)


def on_kept_rows(x, keep):
    kept = x[:, :, keep]
    return attend(kept, kept, kept), attend(x, kept, kept)


def compiled(function):
    return torch.compile(function, backend="latebind", dynamic=True, fullgraph=True)


@torch._dynamo.config.patch(error_on_recompile=True)
def test_masks_strides_and_shared_heads():
    assert_agrees(
        compiled(variants), variants, [arguments(*sizes) for sizes in ((9, 11), (65, 300), (70, 3), (2, 5))]
    )


def test_any_number_of_rows_in_one_routine():
    x = torch.randn(2, 3, 150, 8)
    calls = [(x, torch.arange(150) < count) for count in (140, 0, 1)]
    assert_agrees(compiled(on_kept_rows), on_kept_rows, calls)
    explanation = str(latebind.explain(on_kept_rows, *calls[0]))
    assert "  attention" in explanation and "matmul" not in explanation


def test_gradient_where_a_finite_mask_hides_every_key():
    def total(x, mask):
        return attend(x, x, x, mask).square().sum()

    x, mask = torch.randn(2, 2, 5, 8, requires_grad=True), torch.zeros(2, 1, 1, 5)
    mask[0] = torch.finfo(mask.dtype).min
    with sdpa_kernel(SDPBackend.MATH):  # The fused kernel's gradient is too large by the number of keys.
        expected = torch.autograd.grad(total(x, mask), x)
    torch.testing.assert_close(torch.autograd.grad(compiled(total)(x, mask), x), expected)


@pytest.fixture
def without_the_routine(monkeypatch):
    monkeypatch.setattr(
        _pipeline, "lower_graph", lambda *args: lower_graph(*args[:3], missing_routines=["attention"])
    )


def test_a_target_without_the_routine(without_the_routine):
    assert_agrees(compiled(variants), variants, [arguments(9, 11), arguments(5, 140)])
