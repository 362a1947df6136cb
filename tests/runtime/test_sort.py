"""Sorting and top-k against eager's stable sort."""

import itertools

import pytest
import torch
from runtime.harness import CPP_TYPES, Kernels, fenced, view

SOURCE = r"""
#include "latebind/kernels/sort.h"
#define ENTRY(T)                                                                                  \
  extern "C" const char* sort_##T(View<const T, 2>& rows, i64 keep, i64 descending, T* values,    \
                                  i64* indices) {                                                 \
    RUN(sort(host, rows, keep, descending, values, indices));                                     \
  }
"""


@pytest.fixture(scope="module")
def kernels() -> Kernels:
    return Kernels(SOURCE, CPP_TYPES)


def check(kernels: Kernels, rows: torch.Tensor, *keeps: int) -> None:
    for descending in (False, True):
        expected = rows.sort(dim=1, descending=descending, stable=True).indices
        for keep in {min(keep, rows.shape[1]) for keep in keeps}:
            values = fenced(torch.zeros(len(rows), keep, dtype=rows.dtype))
            indices = fenced(torch.full((len(rows), keep), -1))
            kernels.call("sort", rows.dtype, view(rows), keep, descending, values, indices)
            assert torch.equal(indices, expected[:, :keep])
            bits = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[rows.element_size()]
            assert torch.equal(values.view(bits), rows.view(bits).gather(1, indices))


def awkward(dtype: torch.dtype, rows: int, length: int) -> torch.Tensor:
    """Random bits mixed with ties, extremes, both zeros and both signs of NaN."""
    if dtype == torch.bool:
        return torch.rand(rows, length) < 0.5
    if dtype.is_floating_point:
        special = torch.tensor([0.0, -0.0, torch.nan, -torch.nan, torch.inf, -torch.inf, 1, -1], dtype=dtype)
    else:
        special = torch.tensor([0, 1, torch.iinfo(dtype).min, torch.iinfo(dtype).max], dtype=dtype)
    bits = torch.randint(256, ((rows * length + 1) * dtype.itemsize,), dtype=torch.uint8).view(dtype)
    picks = special[torch.randint(len(special), (rows, length))]
    return torch.where(torch.rand(rows, length) < 0.3, picks, bits[1:].view(rows, length))


@pytest.mark.parametrize("dtype", CPP_TYPES, ids=CPP_TYPES.get)
def test_every_length_and_count(kernels: Kernels, dtype: torch.dtype) -> None:
    torch.manual_seed(0)
    shapes = [(0, 5), (3, 0), (1, 1), (2000, 8), (5, 37), (3, 80), (3, 160), (3, 161), (40, 700), (1, 70_001)]
    for rows, length in shapes:
        check(kernels, fenced(awkward(dtype, rows, length)), 0, 1, 2, 30, 200, length)
    check(kernels, awkward(dtype, 300, 7).T, 3, 300)
    check(kernels, awkward(dtype, 1, 1).expand(2, 500), 3, 500)


@pytest.mark.parametrize("bits", [0, 1, 11, 21, 47, 48, 62])
def test_narrow_ranges_of_wide_keys(kernels: Kernels, bits: int) -> None:
    check(kernels, torch.randint(2**bits, (1, 100_000)) - 12345, 100_000)


def test_top_k_of_ordered_and_long_rows(kernels: Kernels) -> None:
    for rows in (torch.arange(300_000.0)[None], torch.randn(2, 300_000).round(decimals=1)):
        check(kernels, rows, 1, 8, 128)


def test_either_output_may_be_absent(kernels: Kernels) -> None:
    for length, wanted in itertools.product((9, 900), (0, 1)):
        rows = torch.randn(2, length)
        expected = rows.sort(stable=True)[wanted]
        outputs = [None, None]
        outputs[wanted] = torch.empty_like(expected)
        kernels.call("sort", rows.dtype, view(rows), length, False, *outputs)
        assert torch.equal(outputs[wanted], expected)


def test_rejects_keeping_more_than_there_is(kernels: Kernels) -> None:
    with pytest.raises(RuntimeError, match="out of range"):
        kernels.call("sort", torch.float32, view(torch.ones(1, 2)), 3, False, None, None)
