"""Paths that leave a variable with different ranks, dtypes or objects stay apart until they agree."""

import pytest
import torch
from export.harness import check, count_nodes
from torch.export import Dim

import latebind

CALLS = [(torch.tensor(x),) for x in ([1.0, -2.0, 3.0], [-1.0, -2.0], [], [4.0], [1.0, 1.0, -9.0, 2.0])]


def rank(x):
    if x.sum() > 0:
        x = x[None]
    y = x + 1
    return y.flatten()


def dtype(x):
    y = x.long() if x.sum() > 0 else x / 2
    return y.double()


def strings(x):
    names = []
    if x.sum() > 0:
        names.append("positive")
    reduction = "sum" if len(x) > 2 else "norm"
    return x * len(names) + getattr(x, reduction)()


def add_if_given(x, bias):
    return x if bias is None else x + bias


def none_passed_on(x):
    bias = x * 2 if x.sum() > 0 else None
    return add_if_given(x, bias)


def three_kinds(x):
    if x.sum() > 2:
        y = x[:, None, None]
    elif x.sum() > 0:
        y = x[None]
    else:
        y = x
    y = y * 3
    return y.flatten() * y.dim()


def in_rows(x):
    """As torchvision's BoxCoder.decode does."""
    kept = x[x > 0].repeat(4)
    if len(kept) > 0:
        kept = kept.reshape(len(kept) // 4, -1, 2)
    return kept, len(kept)


class Rows(torch.nn.Module):
    @torch.no_grad()
    def forward(self, x):
        return in_rows(x)


class FromACallee(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.rows = Rows()

    def forward(self, x):
        rows, count = self.rows(x)
        halves = []
        for half in (rows * 2, rows - 1):
            halves.append(half.reshape(-1, 2))
        return torch.cat(halves), count


def first_call_of_a_statement(x):
    return in_rows(x)[0].sum() + 1


def size_that_is_negative_on_the_other_path(x):
    y = x
    if len(x) > 1:
        y = x.new_ones(len(x) - 2, 3)
    return y.sum()


def inside_a_loop(x):
    total = x.new_zeros(())
    for value in x:
        step = x[None] if value > 0 else value
        total = total + step.sum()
    return total


@pytest.mark.parametrize(
    "model",
    [
        rank,
        dtype,
        strings,
        none_passed_on,
        three_kinds,
        FromACallee(),
        first_call_of_a_statement,
        size_that_is_negative_on_the_other_path,
        inside_a_loop,
    ],
)
def test_kinds_stay_apart_until_they_agree(model):
    check(model, CALLS, ({0: Dim("n")},))


def test_the_program_grows_linearly():
    def repeated(steps):
        def model(x):
            for _ in range(steps):
                x = rank(x)
            return x

        return count_nodes(latebind.export(model, CALLS[0]))

    assert repeated(6) <= 3 * repeated(2)


def through_a_builtin(x):
    (pair,) = map(in_rows, [x])
    return x * (pair is None)


def none_as_an_argument(x):
    return add_if_given(x, x if x.sum() > 0 else None)


@pytest.mark.parametrize("model", [through_a_builtin, none_as_an_argument])
def test_code_that_cannot_keep_kinds_apart_never_sees_them(model):
    with pytest.raises(latebind.CaptureError, match="depending on"):
        latebind.export(model, CALLS[0])
