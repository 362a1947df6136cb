"""Matrix products against eager, on every path that a shape or a layout selects."""

import itertools
import random
import struct
from concurrent.futures import ThreadPoolExecutor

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
#include "latebind/kernels/products/matmul.h"
{WEIGHT_CACHE}
#define ENTRY(T)                                                                                  \
  extern "C" const char* matmul_##T(View<T, 3>& out, View<const T, 3>& a, View<const T, 3>& b,    \
                                    const T* bias, WeightCache* frozen, Epilogue* epilogue) {{    \
    RUN(matmul(host, out, a, b, bias, frozen, epilogue ? *epilogue : Epilogue()));                \
  }}
"""
LAYOUTS = ["rows", "columns", "spaced", "shared"]


@pytest.fixture(scope="module")
def kernels() -> Kernels:
    return Kernels(SOURCE, FLOATS)


@pytest.fixture(scope="module", params=[False, True], ids=["ours", "xnnpack"])
def packers(request: pytest.FixtureRequest) -> Kernels:
    """Each way of running frozen weights, whichever this architecture prefers."""
    return Kernels(SOURCE, FLOATS, floats_in_xnnpack=request.param)


def operand(
    layout: str, batch: int, rows: int, columns: int, dtype: torch.dtype, scale: int = 1
) -> torch.Tensor:
    def values(*shape):
        return integers(*shape, dtype=dtype) * scale

    if layout == "columns":
        return fenced(values(batch, columns, rows).mT)
    if layout == "spaced":
        return fenced(values(batch, rows + 1, 2 * columns)[:, :rows, ::2])
    if layout == "shared":
        return fenced(values(columns, rows).T.expand(batch, -1, -1))
    return fenced(values(batch, rows, columns))


def check(
    kernels: Kernels,
    a: torch.Tensor,
    b: torch.Tensor,
    bias: torch.Tensor | None = None,
    frozen: object = None,
    threads: int = 3,
    finishes: bool = False,
) -> None:
    out = blank(*a.shape[:2], b.shape[2], dtype=a.dtype)
    epilogue = Epilogue(*out.shape) if finishes else None
    operands = view(out), view(a), view(b), bias, frozen, epilogue and epilogue.fields
    kernels.call("matmul", a.dtype, *operands, threads=threads)
    product = a.double() @ b.double() + (0 if bias is None else bias)
    assert_near(out, epilogue(product) if epilogue else product)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("left", "right"), list(itertools.product(LAYOUTS, LAYOUTS)))
def test_layouts_and_edges(kernels: Kernels, dtype: torch.dtype, left: str, right: str) -> None:
    torch.manual_seed(0)
    random.seed(left + right)
    shapes = [
        (0, 2, 2, 2),
        (2, 0, 3, 3),
        (2, 3, 0, 3),
        (2, 3, 5, 0),
        (1, 1, 1, 1),
        (3, 1, 9, 40),
        (2, 50, 1, 70),
    ]
    shapes += [(1, m, 17 + 5 * m, 131) for m in range(1, 14)]
    shapes += [(1, m, 3 * m + 1, 419) for m in (7, 12, 19, 24, 25)]
    shapes += [(1, 200, 300, 270), (2, 61, 130, 33), (13, 7, 5, 3), (1, 130, 3, 1100), (1, 4, 70, 2500)]
    for (batch, m, n, k), biased in itertools.product(shapes, (False, True)):
        bias = fenced(integers(n, dtype=dtype)) if biased else None
        check(
            kernels,
            operand(left, batch, m, k, dtype),
            operand(right, batch, k, n, dtype),
            bias,
            finishes=biased and dtype == torch.float32,
        )


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("layout", LAYOUTS[:3])
def test_large(kernels: Kernels, dtype: torch.dtype, layout: str) -> None:
    a, b = operand(layout, 1, 513, 520, dtype), operand("columns", 1, 520, 515, dtype)
    check(kernels, a, b / 3, torch.randn(515, dtype=dtype), threads=4)
    if dtype == torch.float32:
        check(kernels, a, b, threads=2, finishes=True)


def test_sees_a_changed_weight(kernels: Kernels) -> None:
    a, b = torch.randn(1, 5, 64), torch.randn(1, 32, 64).mT
    check(kernels, a, b)
    b.data.mul_(2)
    check(kernels, a, b)


@pytest.mark.parametrize(("batch", "n", "k"), [(1, 1, 1), (1, 200, 131), (3, 70, 3), (2, 65, 600)])
@pytest.mark.parametrize("right", LAYOUTS)
def test_frozen_weights_serve_any_row_count(packers: Kernels, batch: int, n: int, k: int, right: str) -> None:
    random.seed(n)
    # The scales give weights that fit in bfloat16, in float16 and in neither.
    for dtype, scale in [(torch.float64, 1), *((torch.float32, scale) for scale in (1, 257, 2049))]:
        b, bias = operand(right, batch, k, n, dtype, scale), fenced(integers(n, dtype=dtype))
        with packers.weight_cache() as cache:
            for m, left in itertools.product((5, 0, 1, 170), LAYOUTS):
                a = operand(left, batch, m, k, dtype)
                check(packers, a, b, bias, cache)
                if dtype == torch.float32:
                    check(packers, a.clone(), b, bias, cache, finishes=True)


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("last", [1e-40, 1 + 2**-20, 70_000.0])
def test_panels_in_16_bits_give_the_same_bits(kernels: Kernels, half: torch.dtype, last: float) -> None:
    """The second weight differs from the first in one element of its last matrix, and is packed in full."""
    narrow = torch.randn(2, 601, 150).to(half).float()
    narrow[0, :3, 0] = torch.tensor([-0.0, 2**-24, 3 * 2**-20])
    full = narrow.clone()
    full[-1, -1, -1] = last

    def product(a, b):
        out = blank(*a.shape[:2], b.shape[2], dtype=a.dtype)
        with kernels.weight_cache() as cache:
            kernels.call("matmul", a.dtype, view(out), view(a), view(b), None, cache, None)
        return out

    for rows in (1, 4, 6, 7, 50):
        a = torch.randn(2, rows, 601)
        assert torch.equal(product(a, narrow)[..., :-1], product(a, full)[..., :-1])
    picks_last = torch.eye(601)[-1].expand(2, 1, -1)
    assert product(picks_last, full)[-1, -1, -1] == full[-1, -1, -1]


def test_frozen_weights_can_run_in_xnnpack() -> None:
    kernels = Kernels(SOURCE, FLOATS[:1], floats_in_xnnpack=True)
    with kernels.weight_cache() as cache:
        check(kernels, torch.randn(1, 3, 20), torch.randn(1, 20, 30), None, cache)
    assert kernels.library.xnnpack_runs() > 0


def test_gelu_is_as_exact_as_its_formula(kernels: Kernels) -> None:
    x = torch.cat([torch.linspace(-9, 9, 100_001), torch.tensor([1e-30, -1e30, 1e30, torch.inf, torch.nan])])
    out, epilogue = blank(1, len(x), 1, dtype=x.dtype), struct.pack("3Piff4x", 0, 0, 0, 2, 0, 0)
    one = torch.ones(1, 1, 1)
    kernels.call("matmul", x.dtype, view(out), view(x[None, :, None]), view(one), None, None, epilogue)
    gate = (out.flatten().double() / x)[x.isfinite() & (x != 0)]
    torch.testing.assert_close(
        gate, x[x.isfinite() & (x != 0)].double().div(2**0.5).neg().erfc() / 2, rtol=0, atol=2e-7
    )
    torch.testing.assert_close(
        out.flatten()[-4:], torch.tensor([0, 1e30, torch.inf, torch.nan]), equal_nan=True
    )


def test_frozen_packs_once_and_again_for_other_weights(packers: Kernels) -> None:
    a, b = torch.randn(1, 40, 300), torch.randn(1, 300, 200)
    expected, out = a.double() @ b.double(), torch.empty(1, 40, 200)
    with packers.weight_cache() as cache:
        check(packers, a, b, None, cache, threads=1)
        b.zero_()
        packers.call("matmul", a.dtype, view(out), view(a), view(b), None, cache, None)
        assert_near(out, expected)
        check(packers, a, torch.randn(1, 300, 200), None, cache)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("m", [3, 70])
def test_nan_and_infinity_stay_in_their_rows(packers: Kernels, frozen: bool, m: int) -> None:
    a, b = torch.randn(1, m, 67), torch.rand(1, 35, 67).mT + 1
    a[0, 1, 0], a[0, 2, 5] = torch.nan, -torch.inf
    with packers.weight_cache() as cache:
        check(packers, a, b, None, cache if frozen else None)


def test_threads_share_a_cache_while_its_weights_change(packers: Kernels) -> None:
    weights = [torch.randn(1, 100, 150) for _ in range(2)]
    with packers.weight_cache() as cache, ThreadPoolExecutor(4) as pool:

        def call(i: int) -> None:
            check(packers, torch.randn(1, 1 + i, 100), weights[i // 10 % 2], None, cache)

        list(pool.map(call, range(100)))


def test_without_libraries() -> None:
    kernels = Kernels(SOURCE, FLOATS[:1], libraries=False, floats_in_xnnpack=True)
    a = torch.randn(1, 512, 512)
    check(kernels, a, a)
    with kernels.weight_cache() as cache, pytest.raises(RuntimeError, match="need XNNPACK"):
        check(kernels, a, a, None, cache)
