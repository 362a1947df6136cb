"""Custom operators that are written in Python are traced through."""

import pytest
import torch
import torchvision
from export.harness import Lowered, check

import latebind


@torch.library.custom_op("export_tests::positive_part", mutates_args=())
def positive_part(x: torch.Tensor, scale: float) -> torch.Tensor:
    if not x.numel():
        return x.new_ones(1)
    return x[x > 0] * scale


@positive_part.register_fake
def _(x, scale):
    return x.new_empty(torch.library.get_ctx().new_dynamic_size())


@torch.library.custom_op("export_tests::double_", mutates_args=("x",))
def double_(x: torch.Tensor) -> None:
    x.mul_(2)


@torch.library.custom_op("export_tests::spectrum", mutates_args=())
def spectrum(x: torch.Tensor) -> torch.Tensor:
    return torch.fft.rfft(x).abs()


@spectrum.register_fake
def wrong_fake(x):
    return torch.empty_like(x)


@torch.library.custom_op("export_tests::in_numpy", mutates_args=())
def in_numpy(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.numpy() + 1)


in_numpy.register_fake(torch.empty_like)

library = torch.library.Library("export_tests", "FRAGMENT")
library.define("halve(Tensor x) -> Tensor")
library.impl("halve", lambda x: x / 2, "CPU")


class Calls(torch.nn.Module):
    def forward(self, x):
        y = torch.ops.export_tests.halve(x)
        double_(y[1:])
        return positive_part(y, 3.0)


CALLS = [(torch.randn(size),) for size in (6, 0, 1, 9)]


def test_bodies_are_traced_through():
    check(Calls(), CALLS)  # which allows no fallback


def test_bodies_in_a_plain_program_are_traced_through():
    class Plain(torch.nn.Module):
        def forward(self, x):
            return positive_part(x, 2.0) + 1

    run = Lowered(torch.export.export(Plain(), CALLS[0], dynamic_shapes=({0: torch.export.Dim("n")},)))
    for (x,) in CALLS:
        torch.testing.assert_close(run(x), Plain()(x))


def test_a_wrong_fake_function_is_reported_with_the_body():
    with pytest.raises(latebind.CaptureError) as refusal:
        latebind.export(lambda x: spectrum(x), (torch.randn(2, 8),))
    for words in ("export_tests::spectrum", "[2, 8]", "in wrong_fake", "[2, 5]", "in spectrum"):
        assert words in str(refusal.value)


def test_a_body_that_leaves_pytorch_stays_an_operator():
    run = latebind.export(lambda x: in_numpy(x) * 2, (torch.zeros(2),)).module()
    assert run(torch.ones(2)).tolist() == [4, 4]


def test_a_native_kernel_is_never_called_on_fake_tensors():
    def pooled(x):
        return torchvision.ops.ps_roi_pool(x, [x.new_tensor([[0, 0, 2, 2]])], 1)

    x = torch.randn(1, 2, 4, 4)
    torch.testing.assert_close(latebind.export(pooled, (x,)).module()(x), pooled(x))
