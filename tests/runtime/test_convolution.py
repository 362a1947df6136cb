"""Convolution and its weight gradient against eager, over random geometries."""

import ctypes
import itertools
import random
from collections.abc import Iterator
from typing import NamedTuple

import pytest
import torch
from runtime.harness import (
    FLOATS,
    WEIGHT_CACHE,
    Epilogue,
    Kernels,
    assert_near,
    blank,
    fenced,
    integers,
    view,
)

SOURCE = rf"""
#include "latebind/kernels/convolution/convolution_gradient.h"
{WEIGHT_CACHE}
#define ENTRY(T)                                                                                        \
  extern "C" const char* convolution_##T(View<T, 5>& out, View<const T, 5>& input,                      \
                                         View<const T, 5>& weight, const T* bias,                       \
                                         ConvolutionGeometry& geometry, WeightCache* frozen,            \
                                         Epilogue* epilogue) {{                                         \
    RUN(convolution(host, out, input, weight, bias, geometry, frozen, epilogue ? *epilogue : Epilogue())); \
  }}                                                                                                    \
  extern "C" const char* weight_gradient_##T(View<T, 5>& grad_weight, View<const T, 5>& grad_out,       \
                                             View<const T, 5>& input, ConvolutionGeometry& geometry) {{ \
    RUN(convolution_weight_gradient(host, grad_weight, grad_out, input, geometry));                     \
  }}
"""


@pytest.fixture(scope="module")
def kernels() -> Kernels:
    return Kernels(SOURCE, FLOATS)


class Layer(NamedTuple):
    rank: int
    weight: torch.Tensor
    bias: torch.Tensor | None
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    transposed: bool
    output_padding: list[int]
    groups: int

    def geometry(self) -> ctypes.Array[ctypes.c_int64]:
        return (ctypes.c_int64 * 11)(
            *self.stride, *self.padding, *self.dilation, self.groups, self.transposed
        )

    def eager(self, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return torch.convolution(
            x.double(), weight, None if self.bias is None else self.bias.double(), *self[3:]
        )

    def random_input(self, batch: int, spare: int) -> torch.Tensor:
        """From the least extent that the layer accepts, to ``spare`` more."""
        extents = []
        for axis, (padding, dilation) in enumerate(zip(self.padding, self.dilation, strict=True)):
            overhang = (self.weight.shape[2 + axis] - 1) * dilation - 2 * padding
            least = 1 + max(0, -(overhang // self.stride[axis]) if self.transposed else overhang)
            extents.append(least + random.randint(0, spare) * (axis >= 3 - self.rank))
        channels = self.weight.shape[0] if self.transposed else self.weight.shape[1] * self.groups
        return fenced(integers(batch, *extents, channels, dtype=self.weight.dtype)).movedim(-1, 1)


def layers(rank: int, transposed: bool, dtype: torch.dtype) -> Iterator[Layer]:
    random.seed(rank)
    torch.manual_seed(rank)

    def per_axis(unused: int, *choices: int) -> list[int]:
        return [unused] * (3 - rank) + random.choices(choices, k=rank)

    channels = [(1, 1, 3), (1, 5, 18), (1, 32, 24), (3, 2, 4), (19, 1, 1), (4, 1, 2)]
    for trial, (groups, inputs, outputs) in enumerate(channels * (3 if rank == 3 else 6)):
        plain = trial < len(channels)
        stride, dilation = per_axis(1, 1, *([] if plain else [2, 3])), per_axis(1, 1, 1, 2)
        padding = per_axis(0, 0, *([] if plain else [1, 3]))
        extra = [
            random.randrange(max(pair)) * (transposed and not plain)
            for pair in zip(stride, dilation, strict=True)
        ]
        leading = (groups * inputs, outputs) if transposed else (groups * outputs, inputs)
        shape = (*leading, *per_axis(1, 1, *([] if plain else [2, 3, 3, 4])))
        order = random.choice([range(5), (0, 2, 3, 4, 1), random.sample(range(5), 5)])
        weight = torch.empty_permuted(shape, list(order), dtype=dtype).copy_(integers(*shape, dtype=dtype))
        bias = fenced(integers(groups * outputs, dtype=dtype)) if random.random() < 0.7 else None
        yield Layer(rank, fenced(weight), bias, stride, padding, dilation, transposed, extra, groups)


def check(kernels: Kernels, layer: Layer, x: torch.Tensor, frozen: object = None) -> None:
    expected = layer.eager(x, layer.weight.double()).movedim(1, -1)
    out = blank(*expected.shape, dtype=x.dtype)
    epilogue = Epilogue(*out.shape) if x.dtype == torch.float32 and random.random() < 0.5 else None
    operands = (view(out.movedim(-1, 1)), view(x), view(layer.weight), layer.bias, layer.geometry(), frozen)
    kernels.call("convolution", x.dtype, *operands, epilogue and epilogue.fields)
    assert_near(out, epilogue(expected) if epilogue else expected)


def inputs_for(layer: Layer) -> list[torch.Tensor]:
    large = {1: 3000, 2: 40, 3: 6}[layer.rank]
    return [layer.random_input(*sizes) for sizes in ((0, 2), (1, 0), (1, large), (5, large // 4))]


every_kind = pytest.mark.parametrize(
    ("rank", "transposed"), [(r, t) for r in (1, 2, 3) for t in (False, True)]
)


@every_kind
@pytest.mark.parametrize("dtype", FLOATS)
def test_convolution(kernels: Kernels, rank: int, transposed: bool, dtype: torch.dtype) -> None:
    for layer in layers(rank, transposed, dtype):
        for x in inputs_for(layer):
            check(kernels, layer, x)


@every_kind
def test_frozen_weights_serve_any_batch_and_extent(kernels: Kernels, rank: int, transposed: bool) -> None:
    for layer in layers(rank, transposed, torch.float32):
        with kernels.weight_cache() as cache:
            for x in inputs_for(layer):
                check(kernels, layer, x, cache)


def test_frozen_weights_can_run_in_xnnpack() -> None:
    kernels = Kernels(SOURCE, FLOATS[:1], floats_in_xnnpack=True)
    for rank, transposed in itertools.product((1, 2), (False, True)):
        for layer in layers(rank, transposed, torch.float32):
            with kernels.weight_cache() as cache:
                for x in inputs_for(layer):
                    before = kernels.library.xnnpack_runs()
                    check(kernels, layer, x, cache)
                    if len(x) and layer.output_padding[2] < layer.stride[2]:
                        assert kernels.library.xnnpack_runs() > before


@pytest.mark.parametrize(("inputs", "outputs", "padding"), [(32, 32, 1), (35, 81, 0), (70, 150, 2)])
@pytest.mark.parametrize("frozen", [False, True])
def test_winograd(kernels: Kernels, inputs: int, outputs: int, padding: int, frozen: bool) -> None:
    random.seed(inputs)
    torch.manual_seed(inputs)
    weight = torch.randn(outputs, 1, 3, 3, inputs).movedim(-1, 1) / 16
    weight, bias = fenced(weight.contiguous() if padding else weight), fenced(torch.randn(outputs))
    layer = Layer(2, weight, bias, [1, 1, 1], [0, padding, padding], [1, 1, 1], False, [0, 0, 0], 1)
    with kernels.weight_cache() as cache:
        for batch, height, width in ((0, 3, 3), (1, 3, 3), (1, 4, 7), (3, 15, 18), (2, 12, 13)):
            x = fenced(torch.randn(batch, 1, height, width, inputs)).movedim(-1, 1)
            if batch == 2:
                x[0, 3, 0, 4, 4], x[1, 0, 0, 7, 2] = torch.nan, torch.inf
            check(kernels, layer, x, cache if frozen else None)


@every_kind
@pytest.mark.parametrize("dtype", FLOATS)
def test_weight_gradient(kernels: Kernels, rank: int, transposed: bool, dtype: torch.dtype) -> None:
    for layer in layers(rank, transposed, dtype):
        for x in inputs_for(layer):
            weight = layer.weight.double().contiguous().requires_grad_()
            out = layer.eager(x.contiguous(), weight)
            grad_out = fenced(integers(*out.movedim(1, -1).shape, dtype=dtype)).movedim(-1, 1)
            actual = blank(*weight.shape, dtype=dtype)
            kernels.call("weight_gradient", dtype, view(actual), view(grad_out), view(x), layer.geometry())
            assert_near(actual, torch.autograd.grad(out, weight, grad_out.double().contiguous())[0])


@pytest.mark.parametrize("groups", [1, 8])
@pytest.mark.parametrize("transposed", [False, True])
def test_nan_spreads_as_in_eager(kernels: Kernels, groups: int, transposed: bool) -> None:
    weight = torch.rand(8, 8 // groups, 1, 3, 3) + 1
    layer = Layer(2, weight, None, [1, 2, 2], [0, 1, 1], [1, 1, 1], transposed, [0, 0, 0], groups)
    x = torch.randn(1, 1, 9, 9, 8).movedim(-1, 1)
    x[0, 3, 0, 4, 4] = torch.nan
    check(kernels, layer, x)
