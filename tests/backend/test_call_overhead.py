"""What a compiled call does not do."""

import torch

from latebind._torch_private.reinterpretation import reinterpret_tensor
from support import assert_agrees


def test_dynamo_computes_no_size_arguments(monkeypatch):
    def scaled(x):
        return x[x > 0] * x.shape[1]

    fast = torch.compile(scaled, backend="latebind", fullgraph=True, dynamic=True)
    fast(torch.randn(3, 4))
    monkeypatch.setattr(torch._dynamo.utils, "call_size", None, raising=False)
    assert_agrees(fast, scaled, [(torch.randn(5, 7),)])


def test_a_reinterpreted_tensor_shares_memory_without_being_a_view():
    whole = torch.arange(12.0)
    part = reinterpret_tensor(whole[2:], (2, 2), (4, 1), 1)
    whole.neg_()
    assert part.tolist() == [[-3, -4], [-7, -8]]
    assert part._base is None
