"""Operators with no rule run in ATen, from inside the compiled program, and are reported."""

import pytest
import torch

import latebind
from support import assert_agrees


@torch.library.custom_op("fallback_tests::positive", mutates_args=())
def positive(x: torch.Tensor) -> torch.Tensor:
    if x.isnan().any():
        raise KeyError("a NaN")
    return x[x > 0].repeat_interleave(2)[::2]


@positive.register_fake
def _(x):
    return x.new_empty(torch.library.get_ctx().new_dynamic_size())


@torch.library.custom_op("fallback_tests::double_", mutates_args=("x",))
def double_(x: torch.Tensor) -> None:
    x.mul_(2)


@torch.library.custom_op("fallback_tests::shorter", mutates_args=())
def shorter(x: torch.Tensor) -> torch.Tensor:
    return x[1:].clone()


shorter.register_fake(torch.empty_like)


def uses_positive(x):
    return positive(x * 2).cumsum(0)


def test_a_custom_operator_may_decide_a_size_and_raise():
    fast = torch.compile(uses_positive, backend="latebind", fullgraph=True, dynamic=True)
    with pytest.raises(KeyError, match="a NaN"):
        fast(torch.full((4,), torch.nan))
    assert_agrees(fast, uses_positive, [(torch.randn(9),), (-torch.rand(5),), (torch.tensor([-1.0, 2]),)])


def test_a_custom_operator_may_mutate():
    def twice(x):
        kept = x[x > 0]
        double_(kept)
        double_(x)
        return kept + 1

    assert_agrees(torch.compile(twice, backend="latebind", fullgraph=True), twice, [(torch.randn(9),)])


def test_a_wrong_fake_function_raises_instead_of_reading_out_of_bounds():
    with pytest.raises(RuntimeError, match=r"size 8 .* not 9 .*fallback_tests.shorter"):
        torch.compile(lambda x: shorter(x) + 1, backend="latebind", fullgraph=True)(torch.randn(9))


def test_complex_and_unusual_dtypes_pass_through():
    def spectrum(x, codes):
        values = torch.linalg.eigvals(x.diag())
        return values, values.conj().imag + values.abs(), codes.to(torch.float8_e4m3fn).float()[x > 0]

    assert_agrees(torch.compile(spectrum, backend="latebind"), spectrum, [(torch.randn(4), torch.randn(4))])


@pytest.mark.parametrize("grad", [False, True])
def test_an_operator_with_effects_runs_and_raises(grad, capfd):
    def inverted(x, keep):
        torch.ops.aten._print("inverting")
        return torch.linalg.inv(x[keep].T @ x[keep])

    calls = [(torch.randn(30, 3), torch.arange(30) < kept) for kept in (20, 0, 30)]
    fast = torch.compile(inverted, backend="latebind", fullgraph=True)
    assert_agrees(fast, inverted, calls, grad, rtol=1e-4, atol=1e-4)
    assert capfd.readouterr().out.count("inverting") == 2 * len(calls)


def test_random_numbers_follow_the_seed():
    def noisy(x):
        return x[torch.rand_like(x) > 0.5] + torch.randn(())

    x, results = torch.randn(50), []
    for function in (noisy, torch.compile(noisy, backend="latebind", fullgraph=True)):
        torch.manual_seed(3)
        results.append(function(x))
    torch.testing.assert_close(*results)


def test_explain_lists_a_fallback():
    (fallback,) = latebind.explain(uses_positive, torch.randn(9)).fallbacks
    assert fallback.name == "fallback_tests.positive.default"
    assert fallback.location.startswith("test_fallbacks.py:")


def test_fallbacks_can_be_refused():
    strict = torch.compile(uses_positive, backend="latebind", options={"fallback": "error"})
    with pytest.raises(
        Exception, match=r"(?s)fallback_tests.positive.*test_fallbacks.py.*positive\(x \* 2\)"
    ):
        strict(torch.randn(9))
