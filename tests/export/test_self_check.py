"""Export compares the program with eager on the example."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode

import latebind
from latebind._export.check import eager_run

X = torch.tensor([1.0, 2.0, 3.0])


def either(traced, otherwise):
    return traced if torch.compiler.is_exporting() else otherwise


class Counts(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x):
        self.total = self.total + either(1, 2)
        return x


def raises_if_traced(x):
    assert x.sum() > either(100, 0)
    return x


WRONG = [
    (lambda x: x + either(0.01, 0), r"`output`, 3 of 3 elements differ; at \[0\] the program gives 1.01"),
    (lambda x: {"a": x, "b": [x, x[: either(1, 2)]]}, r"`output\['b'\]\[1\]`.* shape \[1\], and eager"),
    (lambda x: x.argsort() + either(1, 0), "`output`"),
    (lambda x: x.half() * either(1.1, 1), "`output`"),
    (lambda x: x * either(math.nan, 1), "gives nan"),
    (lambda x: (x, either(1, 2)), r"`output\[1\]`"),
    (lambda x: either(x, (x, x)), "exists only in"),
    (lambda x: x + torch.rand(3) + either(0.1, 0), "`output`"),
    (lambda x: x.add_(either(1, 2)).shape[0], "the argument `x`"),
    (Counts(), "the state `total`"),
    (raises_if_traced, "fails on the example"),
]


@pytest.mark.parametrize(("model", "message"), WRONG)
def test_a_mismatch_is_refused_and_named(model, message):
    with pytest.raises(latebind.CaptureError, match=message):
        latebind.export(model, (X,))
    latebind.export(model, (X,), check=False)


def ties(x):
    keys = torch.zeros(3, dtype=torch.int64)
    return either(keys.argsort(stable=True).flip(0), keys.argsort())


def partly_written(x):
    y = either(torch.full((4,), 7.0), torch.empty(4))
    y[:3] = x
    return y


RIGHT = {
    "rounding": lambda x: either((x + 1e4) - 1e4 + 1e-3, (x + 1e4) - 1e4),
    "threshold": lambda x: x[x * either(1 + 2e-7, 1) > 2],
    "half": lambda x: F.layer_norm(x.bfloat16().softmax(0), (3,)),
    "nan": lambda x: torch.stack([(x - 2).log(), x / 0]),
    "ties": ties,
    "empty": partly_written,
    "rejected example": lambda x: x[x.long() * 9],
    "draws": lambda x: (
        F.dropout(x, 0.5),
        torch.randn_like(x),
        x.multinomial(2),
        F.rrelu(-x, training=True),
        torch.randperm(9),
        F.gumbel_softmax(x),
        torch.bernoulli(x / 4),
        F.alpha_dropout(x, 0.5, True),
        F.dropout1d(x[None], 0.5),
        torch.normal(x, 2.0),
    ),
    "widened number": lambda x: 1 if x.sum() > 0 else x.sum(),
    "cond": lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)),
}


@pytest.mark.parametrize("model", RIGHT.values(), ids=RIGHT)
def test_what_the_example_leaves_open_is_not_a_mismatch(model):
    latebind.export(model, (X,))


def test_examples_without_data():
    with FakeTensorMode():
        fake = torch.empty(3)
    assert torch.equal(latebind.export(lambda x: x * 2, (fake,)).module()(X), X * 2)
    program = latebind.export(torch.nn.Linear(3, 2, device="meta"), (X.to("meta"),))
    assert program.module()(X.to("meta")).shape == (2,)


def test_an_example_on_which_a_loop_never_ends(monkeypatch):
    def model(x):
        while x.sum() < 9:
            x = x * 2
        return x

    monkeypatch.setattr(eager_run, "_SECONDS_FOR_A_CALL", 0)
    monkeypatch.setattr(eager_run, "_FEWEST_OPERATORS", 100)
    with pytest.warns(UserWarning, match="was not checked"):
        program = latebind.export(model, (X * 0,))
    assert torch.equal(program.module()(X), X * 2)


class ChangesEverything(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.weight = torch.nn.BatchNorm1d(3), torch.nn.Parameter(torch.ones(3))
        self.register_buffer("mean", torch.zeros(3))

    def forward(self, x):
        self.weight.data.mul_(2)
        self.mean.data = self.mean + x.mean(0)
        return F.dropout(self.norm(x.add_(1)), 0.5) * self.weight + self.mean


def test_the_model_the_example_and_the_generator_are_left_as_they_were():
    model, x = ChangesEverything(), torch.randn(4, 3)
    before = copy.deepcopy([model.state_dict(), x, torch.get_rng_state(), model.mean.data_ptr()])
    latebind.export(model, (x,))
    after = [model.state_dict(), x, torch.get_rng_state(), model.mean.data_ptr()]
    torch.testing.assert_close(after, before, rtol=0, atol=0)


def test_an_error_is_the_models_own_only_if_eager_raises_it_too():
    def model(x, limit):
        if len(x) > either(0, limit):
            raise ValueError("too long")

    with pytest.raises(ValueError, match="too long"):
        latebind.export(model, (X, 0))
    with pytest.raises(latebind.CaptureError, match=r"(?s)too long.*test_self_check.py"):
        latebind.export(model, (X, 9))
