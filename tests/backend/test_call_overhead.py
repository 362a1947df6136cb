"""What a compiled call does not do."""

import sys

import pytest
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


def python_functions_run(call):
    names = []
    sys.setprofile(lambda frame, event, _: event == "call" and names.append(frame.f_code.co_name))
    try:
        call()
    finally:
        sys.setprofile(None)
    return names


@pytest.mark.parametrize(
    ("function", "is_wrapped"),
    [
        (lambda x: x[x > 0].sum(), False),
        (lambda x: (x[x > 0].sum(), x.neg_()), True),
        (lambda x: (x[x > 0].sum(), x[1:]), True),
    ],
    ids=["plain", "mutation", "alias"],
)
def test_aot_autograd_wraps_a_call_only_if_it_has_work_to_do(function, is_wrapped):
    fast, x = torch.compile(function, backend="latebind", fullgraph=True, dynamic=True), torch.randn(9)
    fast(x)
    names = python_functions_run(lambda: fast(x))
    assert ("runtime_wrapper" in names) == is_wrapped
    assert "record_pregraph_bytecode_enter" not in names
    assert_agrees(fast, function, [(x,)])


def test_the_next_graph_knows_that_a_count_varies():
    select = torch.compile(lambda x: x[x > 0], backend="latebind")
    graphs = []
    double = torch.compile(lambda x: x * 2, backend=lambda graph, _: graphs.append(graph) or graph)
    for kept in (3, 5):
        assert len(double(select(torch.arange(9.0) - 8 + kept))) == kept
    assert len(graphs) == 1
