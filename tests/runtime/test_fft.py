"""Fourier transforms against NumPy's."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from runtime.harness import FLOATS, Kernels, assert_near, blank, fenced

SOURCE = r"""
#include "latebind/kernels/fft/fft.h"
#define SIGNATURE(name, T) extern "C" const char* name##_##T(T* out, const T* in, i64 rows, i64 n, f64 scale)
#define ENTRY(T)                                                                 \
  SIGNATURE(fft, T) { RUN(fft_complex(host, out, in, rows, n, false, scale)); }  \
  SIGNATURE(ifft, T) { RUN(fft_complex(host, out, in, rows, n, true, scale)); }  \
  SIGNATURE(rfft, T) { RUN(fft_real_forward(host, out, in, rows, n, scale)); }   \
  SIGNATURE(irfft, T) { RUN(fft_real_inverse(host, out, in, rows, n, scale)); }
"""
TRANSFORMS = ["fft", "ifft", "rfft", "irfft"]


@pytest.fixture(scope="module")
def kernels() -> Kernels:
    return Kernels(SOURCE, FLOATS)


def random_rows(name: str, dtype: torch.dtype, rows: int, n: int) -> torch.Tensor:
    shape = {"rfft": (n,), "irfft": (n // 2 + 1, 2)}.get(name, (n, 2))
    return fenced(torch.randn(rows, *shape, dtype=dtype))


def transform(kernels: Kernels, name: str, x: torch.Tensor, n: int) -> torch.Tensor:
    out = blank(len(x), *{"rfft": (n // 2 + 1, 2), "irfft": (n,)}.get(name, (n, 2)), dtype=x.dtype)
    kernels.call(name, x.dtype, out, x, len(x), n, n**-0.5)
    return out


def exact(name: str, x: torch.Tensor, n: int) -> torch.Tensor:
    """On Intel's processors, eager's own library is 25 times less accurate at some lengths, such as 34."""
    source = x.double() if name == "rfft" else torch.view_as_complex(x.double())
    result = torch.from_numpy(getattr(np.fft, name)(source.numpy(), n, norm="ortho"))
    return result if name == "irfft" else torch.view_as_real(result)


def check(kernels: Kernels, name: str, dtype: torch.dtype, rows: int, n: int) -> None:
    x = random_rows(name, dtype, rows, n)
    assert_near(transform(kernels, name, x, n), exact(name, x, n))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", TRANSFORMS)
def test_every_kind_of_length(kernels: Kernels, name: str, dtype: torch.dtype) -> None:
    torch.manual_seed(0)
    for n in [*range(1, 37), 49, 127, 128, 131, 254, 257, 262, 400, 645, 1000, 1009, 2310, 4096]:
        for rows in (0, 1, 3, 35):
            check(kernels, name, dtype, rows, n)
    for rows, n in [(1, 2**17), (2, 44100), (1, 65537), (9, 20014), (1, 127 * 127)]:
        check(kernels, name, dtype, rows, n)


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize("n", [15, 131, 1000])
def test_a_nan_stays_in_its_row(kernels: Kernels, name: str, n: int) -> None:
    x = random_rows(name, torch.float32, 10, n)
    x[0] = torch.nan
    assert_near(transform(kernels, name, x, n)[1:], exact(name, x[1:], n))


def test_threads_use_more_lengths_than_the_cache_holds(kernels: Kernels) -> None:
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda i: check(kernels, "rfft", torch.float32, 2, 200 + i // 2 % 150), range(600)))


def test_rejects_a_length_of_zero(kernels: Kernels) -> None:
    with pytest.raises(RuntimeError, match="Invalid number of data points"):
        kernels.call("fft", torch.float32, None, None, 1, 0, 1.0)
