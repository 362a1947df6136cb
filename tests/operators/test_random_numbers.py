"""Random operators give eager's numbers, and leave the generator where eager leaves it."""

import threading

import pytest
import torch
import torch.nn.functional as F

import latebind
from latebind._options import Options
from latebind._pipeline import compile_aten_graph
from latebind._registration import compile_afresh
from latebind.lowering.tensor_ir.interpreter import interpret
from support import Interpreted

DRAWS = {
    "rand": lambda x: torch.rand(len(x), 3),
    "rand_like": lambda x: torch.rand_like(x.T, dtype=torch.float64),
    "rand_like, rounded": lambda x: torch.rand_like(x, dtype=torch.bfloat16),
    "not merged": lambda x: torch.rand_like(x) - torch.rand_like(x),
    "not repeated": lambda x: (lambda r: r[:, None] - r[None, :9])(torch.rand(len(x))),
    "uniform": lambda x: x.clone().uniform_(-2, 3),
    "randn": lambda x: torch.randn(len(x)),
    "randn, one": lambda x: torch.randn(()),
    "randn_like": lambda x: torch.randn_like(x, dtype=torch.float64),
    "randn_like, transposed": lambda x: torch.randn_like(x.T),
    "normal_": lambda x: x.clone().normal_(1, 2),
    "normal of tensors": lambda x: torch.normal(x.T, x[:, 0]),
    "normal of a mean": lambda x: torch.normal(x, 0.5),
    "normal of numbers": lambda x: torch.normal(1.0, 3.0, (len(x), 2)),
    "log_normal": lambda x: x.clone().log_normal_(0, 0.5),
    "exponential": lambda x: x.clone().exponential_(2),
    "cauchy": lambda x: x.clone().cauchy_(),
    "geometric": lambda x: x.clone().geometric_(0.3),
    "bernoulli": lambda x: torch.bernoulli(x.double()),
    "bernoulli of a number": lambda x: x.clone().bernoulli_(0.3),
    "bernoulli of a row": lambda x: x.clone().bernoulli_(x[:, :1]),
    "dropout": lambda x: F.dropout(x.T, 0.4),
    "randint": lambda x: torch.randint(len(x) + 1, (len(x), 2)),
    "randint, wide": lambda x: torch.randint(-(2**40), 2**40, (3,)),
    "randint_like": lambda x: torch.randint_like(x, 7) + torch.randint_like(x, -3, 3, dtype=torch.int8),
    "randperm": lambda x: x[torch.randperm(len(x))],
    "multinomial": lambda x: torch.multinomial(x, 2),
    "multinomial with replacement": lambda x: torch.multinomial(x, 4, replacement=True),
}


def every_draw(x, keep):
    kept = x[keep]
    return {name: draw(kept) for name, draw in DRAWS.items()}


def assert_same_stream(compiled, function, *args):
    outcomes = []
    for run in (compiled, function):
        torch.manual_seed(7)
        outcomes.append([run(*args), run(*args), torch.randn(3), torch.get_rng_state()[:5016]])
    torch.testing.assert_close(*outcomes, rtol=1e-5, atol=1e-5)


def strictly(function):
    return torch.compile(
        function, backend="latebind", fullgraph=True, dynamic=True, options={"fallback": "error"}
    )


def test_every_draw_follows_the_seed():
    def compiler(*args, **kwargs):
        graph = compile_aten_graph(*args, **kwargs)
        return lambda given: interpret(graph.program, given) if interpreting else graph(given)

    fast, x = compile_afresh(every_draw, Options(fallback="error"), compiler), torch.rand(2500, 17)
    for interpreting in (False, True):
        for count in (0, 1, 5, 16, 37) if interpreting else (0, 1, 5, 16, 37, 2500):
            assert_same_stream(fast, every_draw, x, torch.arange(2500) < count)


@pytest.mark.parametrize("training", [False, True])
def test_each_draw_happens_once_whether_it_is_used_or_not(training):
    def function(x):
        torch.rand(5)
        return F.dropout(x[x > 0], 0.5).sin().sum() * torch.rand(()) + (x * torch.randn(len(x))).sum()

    def step(run):
        return lambda x: torch.autograd.grad(run(x), x) if training else run(x)

    assert_same_stream(step(Interpreted(function)), step(function), torch.randn(9, requires_grad=training))


def test_bad_parameters_raise():
    def draws(chances, weights, high):
        return torch.bernoulli(chances), torch.multinomial(weights, 1), torch.randint(high.sum().item(), (2,))

    fast, good = strictly(draws), (torch.rand(4), torch.rand(4), torch.ones(3).long())
    fast(*good)
    for position, bad, message in [
        (0, good[0] + 1, r"in \[0, 1\]"),
        (1, -good[1], "element < 0"),
        (1, good[1] * 0, "sum of probabilities"),
        (2, good[2] * 0, "from=0 >= to=0"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            fast(*good[:position], bad, *good[position + 1 :])


def noisy(x):
    return x[torch.rand_like(x) > 0.5] + torch.randn(())


def test_threads_never_get_the_same_numbers():
    fast, drawn = strictly(lambda x: torch.rand_like(x)), []
    x = torch.empty(2000, dtype=torch.float64)
    fast(x)

    def keep_drawing(function):
        drawn.extend([function(x) for _ in range(50)])

    threads = [threading.Thread(target=keep_drawing, args=(fast,)) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert torch.cat(drawn).unique().numel() == 150 * len(x)


def test_a_package_follows_the_seed_and_calls_no_operator(tmp_path):
    x = torch.randn(50)
    loaded = latebind.load(latebind.package(latebind.export(noisy, (x,)), tmp_path / "noisy.lbp"))
    assert_same_stream(loaded, noisy, x)
    with torch.profiler.profile() as profile:
        loaded(x)
    assert not [event.name for event in profile.events() if event.name.startswith("aten::")]
