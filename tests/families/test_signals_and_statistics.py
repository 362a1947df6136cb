"""Fourier transforms of a late length, distributions that validate, and operands from separate masks."""

import math

import pytest
import torch
import torch.nn.functional as F
from families.routes import ROUTES, check, masked_calls
from torch import distributions, fft
from whole_frame.harness import Compiled

import latebind

CELL = torch.nn.LSTMCell(3, 3)


def one_dimension(x):
    spectrum = fft.rfft(x, dim=0)
    others = fft.fft(x.T, norm="ortho"), fft.ifft(spectrum, n=4, dim=0)
    return spectrum.abs(), [z.abs() for z in others], fft.irfft(spectrum * 2, len(x), 0), fft.fftfreq(len(x))


def correlation(x):
    return fft.irfft2(fft.rfft2(x).conj() * fft.rfft2(x.sin()), s=x.shape)


def policy(x):
    move, button = distributions.Normal(x, x.exp()), distributions.Categorical(logits=x)
    return (
        move.log_prob(x.sin()),
        button.entropy(),
        distributions.kl_divergence(move, distributions.Normal(0.0, 1.0)),
    )


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("function", [one_dimension, correlation, policy])
def test_at_a_late_size(function, route):
    check(lambda x, keep: function(x[keep]), route, masked_calls(counts=(5, 0, 1, 4)))


@pytest.mark.parametrize("route", ROUTES)
def test_operands_from_separate_masks(route):
    def combined(x, keep):
        a, b = x[keep], x[keep.flip(0)]
        products = (
            torch.inner(a.T, b.T),
            torch.tensordot(a, b, ([0], [0])),
            torch.linalg.multi_dot([a.T, b, a.T]),
        )
        return CELL(a, (b, x[keep.roll(1)])), products, F.cross_entropy(a, b.softmax(1), label_smoothing=0.1)

    check(combined, route, masked_calls(counts=(5, 1, 4)))


def test_a_distribution_still_rejects_its_parameters():
    check(lambda x: distributions.Normal(x, x).entropy(), "export", [(torch.ones(2),), (-torch.ones(2),)])


def test_a_message_that_cannot_be_traced_does_not_stop_an_export():
    def checked(x):
        if (x < 0).any():
            raise ValueError("negative at " + ", ".join(hex(n) for n in sorted(set(x.long().tolist()))))
        return x.sqrt()

    run = latebind.export(checked, (torch.ones(3),)).module()
    assert run(torch.full((3,), 4.0)).tolist() == [2, 2, 2]
    with pytest.raises(ValueError, match="negative at"):
        run(-torch.ones(3))


def test_arithmetic_on_a_float_that_becomes_a_constant_keeps_its_fraction():
    def scaled(x):
        return x * math.log(math.sqrt(2 * math.pi)) + math.log(math.pi)

    x = torch.randn(3)
    torch.testing.assert_close(Compiled(scaled, dynamic=True)(x), scaled(x))


@pytest.mark.parametrize("route", ROUTES)
def test_padding_with_a_late_number(route):
    def ends_of_runs(x, keep):
        kept = x[keep]
        return F.pad(kept[:, 0].sign().diff().nonzero()[:, 0], (0, 1), value=len(kept) - 1), kept.sum()

    check(ends_of_runs, route)
