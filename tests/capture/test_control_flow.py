"""torch.cond and torch.while_loop, and Python branches on data."""

import pytest
import torch
from capture.harness import Compiled, check

from latebind.lowering.errors import CaptureError


def signed_inputs():
    return [(torch.randn(5, 3) + 1,), (-torch.rand(4, 3),), (torch.rand(6, 3),)]


def test_a_branch_returns_its_operand():
    check(lambda x: torch.cond(x.sum() > 0, lambda x: x, lambda x: x.sin(), (x,)) * 2, signed_inputs())


def test_a_branch_returns_its_operand_under_autograd():
    check(
        lambda x: torch.cond(x.sum() > 0, lambda x: x, lambda x: x.T.sin().T, (x,)) * 2,
        signed_inputs(),
        grad=True,
        reference=lambda x: (x if x.sum() > 0 else x.sin()) * 2,
    )


def test_branches_differ_in_size_and_layout():
    def select(x):
        return x[:, x[0] > 0]

    def shift(x):
        return x.T[1:]

    check(
        lambda x: torch.cond(x.sum() > 0, select, shift, (x,)).cos(),
        signed_inputs(),
        grad=True,
        reference=lambda x: (select(x) if x.sum() > 0 else shift(x)).cos(),
    )


def test_operands_alias_each_other_and_include_an_int():
    def branches(x):
        return torch.cond(x.sum() > 0, lambda a, b, n: a[0] * b + n, lambda a, b, n: b, (x, x[1], x.shape[0]))

    check(branches, signed_inputs(), reference=lambda x: x[0] * x[1] + len(x) if x.sum() > 0 else x[1])


def test_a_branch_that_is_not_taken_checks_nothing():
    def best(kept):
        return kept.max() + kept[-1] + kept.narrow(0, 1, 1).sum() + kept.topk(2).values.sum()

    def guarded(x):
        kept = x[x > 0]
        return torch.cond(kept.shape[0] > 1, best, torch.sum, (kept,))

    check(
        guarded, signed_inputs(), reference=lambda x: best(x[x > 0]) if (x > 0).sum() > 1 else x[x > 0].sum()
    )


def test_sizes_need_to_match_only_in_the_branch_that_is_taken():
    def guarded(x):
        a, b = x[x > 0], x[x > -5]
        return torch.cond(
            a.shape[0] == b.shape[0], lambda a, b: a @ b, lambda a, b: a.sum() + b.sum(), (a, b)
        )

    def reference(x):
        a, b = x[x > 0], x[x > -5]
        return a @ b if len(a) == len(b) else a.sum() + b.sum()

    check(guarded, signed_inputs(), reference=reference)


def test_a_loop_passes_an_operand_through():
    def halve(x):
        return torch.while_loop(lambda y, x: y.abs().max() > 0.3, lambda y, x: (y / 2, x), (x * 2, x))

    def reference(x):
        y = x * 2
        while y.abs().max() > 0.3:
            y = y / 2
        return y, x

    check(halve, signed_inputs(), reference=reference)


def branch_in_python(x):
    kept = x[x > 0]
    if kept.shape[0] > 2:
        return kept.max()
    return kept[:1]


def test_a_python_branch_whose_sides_differ_in_rank_is_refused_with_its_line():
    with pytest.raises(CaptureError, match=r"cannot compile .* 0-d .* 1-d .* test_control_flow.py:\d+"):
        Compiled(branch_in_python).call(torch.randn(5))


@pytest.mark.parametrize("function", [branch_in_python, lambda x: (x > 0).flatten().nonzero().squeeze() + 1])
def test_what_is_refused_breaks_the_graph_without_fullgraph(function):
    compiled = Compiled(function, fullgraph=False)
    for call in (*signed_inputs(), (torch.tensor([[-1.0, 1], [-1, -1]]),)):
        compiled.agrees(*call)


def test_a_list_of_late_length_breaks_the_graph_or_is_refused():
    def pieces(x):
        lengths = (x[:, 0] > 0).nonzero()[:, 0]
        return x.sin().flatten()[: len(set(lengths.tolist()))]

    compiled = Compiled(pieces, fullgraph=False)
    for call in signed_inputs():
        compiled.agrees(*call)
    assert "nonzero" in compiled.operators()[0]
    torch._dynamo.reset()
    with pytest.raises(CaptureError, match="tolist"):
        torch.compile(pieces, backend="latebind", fullgraph=True)(*signed_inputs()[0])


def test_the_code_before_a_loop_with_a_break_is_compiled():
    def skip_empty(x):
        x = x.sin() * 2
        for column in range(3):
            torch._dynamo.graph_break()
            kept = x[x[:, column] > 0]
            if len(kept) == 0:
                continue
            x = x - kept.amax(0)
        return x

    assert "sin" in check(skip_empty, signed_inputs(), fullgraph=False).operators()[0]
