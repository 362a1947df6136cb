"""Work that is spread or gathered to suit a GPU: long rows, experts, and half precision."""

import pytest
import torch
import torch.nn.functional as F

from latebind import _triton
from latebind._capture.operators.attention import attention
from latebind._capture.operators.segment_attention import segment_attention
from latebind.lowering.passes import long_rows


def test_long_rows_are_split_at_run_time(target, monkeypatch):
    monkeypatch.setattr(long_rows, "_ROW_CHUNK", 16)
    monkeypatch.setattr(long_rows, "_ENOUGH_ROWS", 8)

    def reduced(x):
        return x.softmax(1), x.argmax(1), x.var(1), (x > 2).any(1), x[:, x[0] > 0].sum(1)

    target.check(reduced, [(torch.randn(*shape),) for shape in ((3, 150), (2, 64), (5, 20), (9, 100))])
    target.assert_cubins()


def test_a_long_segment_is_split(target, monkeypatch):
    monkeypatch.setattr(long_rows, "_SEGMENT_CHUNK", 8)

    def pooled(values, offsets):
        rows = torch.nested.nested_tensor_from_jagged(values, offsets)
        return (rows.softmax(1) * rows).sum(1)

    lengths = [3, 50, 0, 8, 5, 16, 1], [8, 8, 9], [2, 3]
    target.check(pooled, [(torch.randn(sum(n), 4), torch.tensor([0, *n]).cumsum(0)) for n in lengths])
    assert "library.search" in target.graphs[0].source
    assert target.size_reads == 0
    target.assert_cubins()


class Experts(torch.nn.Module):
    def __init__(self, count, dtype):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(20, 70, dtype=dtype) for _ in range(count))

    def forward(self, x, chosen, places):
        result = x.new_zeros(len(x), 70, dtype=torch.float32)
        for number, layer in enumerate(self.layers):
            row, _ = torch.where(chosen == number)
            result.index_add_(0, places[row], layer(x[row]).float().tanh())
        return result


@pytest.mark.parametrize(("count", "dtype"), [(10, torch.float32), (3, torch.bfloat16)], ids=str)
def test_experts_run_side_by_side(target, count, dtype):
    def call(rows, choices, spill=0):
        return (
            torch.randn(rows, 20, dtype=dtype),
            torch.randint(choices, (rows, 2)),
            torch.randperm(rows) + spill,
        )

    tolerance = 1e-4 if dtype == torch.float32 else 2e-2
    calls = [call(90, count), call(70, 1), call(5, count + 4), call(6, count, spill=1), call(7, count)]
    target.check(Experts(count, dtype), calls, rtol=tolerance, atol=tolerance)
    assert "side_by_side" in target.graphs[0].source
    assert target.size_reads == 0
    target.assert_cubins()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_and_its_gradients(target, dtype):
    def layers(x, weight, offsets):
        images = F.conv1d(x.T[None], weight[:, :, None])[0].T
        q = F.linear(images, weight, weight[0]).view(-1, 2, 16) / 8
        return segment_attention(q, q.flip(0), q, offsets, offsets, 0.25, True)[0]

    calls = [
        (torch.randn(80, 32).to(dtype), (torch.randn(32, 32) / 4).to(dtype), torch.tensor([0, 70, 70, 80]))
    ]
    target.check(layers, calls, grad=True, rtol=5e-2, atol=0.25 if dtype == torch.bfloat16 else 5e-2)


@pytest.mark.parametrize(("causal", "has_bias"), [(False, False), (True, False), (True, True)])
def test_dense_attention_and_its_gradients_run_in_the_library(target, monkeypatch, causal, has_bias):
    target_for = _triton.target_for
    monkeypatch.setattr(_triton, "target_for", lambda device, _: target_for(device))

    def attended(q, k, v):
        bias = (k[:, :1, None, :, 0].detach() > 1) * -50.0 if has_bias else None
        return attention(q, k, v, bias, None, causal)

    def call(queries, keys):
        return torch.randn(2, 4, queries, 8), torch.randn(2, 2, 8, keys).mT, torch.randn(2, 2, keys, 8)

    target.check(attended, [call(5, 7), call(9, 3)], grad=True)
    assert "library.attention_backward" in target.graphs[1].source


def test_the_reference_for_attentions_gradients():
    q, k, v = (torch.randn(2, heads, 3, 4, dtype=torch.float64, requires_grad=True) for heads in (4, 2, 2))
    bias = torch.randn(1, 1, 3, 3, dtype=torch.float64)
    assert torch.autograd.gradcheck(lambda *x: attention(*x, bias, None, True), (q, k, v), fast_mode=True)
