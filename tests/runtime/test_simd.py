"""The SIMD layer against eager, for this processor and for the portable fallback."""

import ctypes
import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
from runtime.harness import CPP_TYPES, FLOATS, argument, build, fenced

INTEGERS = [torch.int32, torch.int64]
NUMBERS = FLOATS + INTEGERS
COMPUTED = [*NUMBERS, torch.bool]


class Case(NamedTuple):
    expression: str
    dtype: torch.dtype
    eager: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
    ulps: float = 0


def dividing(divide: Callable[..., torch.Tensor], by_minus_one: int, **options: str) -> Callable:
    """Eager raises or traps on the divisors 0 and -1, for which the layer defines a result."""

    def eager(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        result = divide(a, b.masked_fill((b == 0) | (b == -1), 1), **options)
        return torch.where(b == -1, a * by_minus_one, result).masked_fill(b == 0, 0)

    return eager


def to_integer(dtype: torch.dtype) -> Callable:
    lowest = torch.iinfo(dtype).min
    return lambda a, b: torch.where(a.abs() < -float(lowest), a, float(lowest)).to(dtype)


def unary(name: str) -> Callable:
    return lambda a, b: getattr(torch, name)(a)


def exact_cases() -> list[Case]:
    table: list[tuple[str, list[torch.dtype], Callable]] = [
        ("a + b * a - (-b)", NUMBERS, lambda a, b: a + b * a + b),
        ("T(2) / a + b / T(3)", FLOATS, lambda a, b: torch.full_like(a, 2) / a + b / torch.full_like(a, 3)),
        ("(a & b) ^ (~a | T(5))", INTEGERS, lambda a, b: (a & b) ^ (~a | 5)),
        ("((a & true) ^ !b) | (false == a)", [torch.bool], lambda a, b: (a ^ ~b) | ~a),
        ("a < b", COMPUTED, torch.lt),
        ("a >= b", COMPUTED, torch.ge),
        ("(a <= b) ^ (a == b)", COMPUTED, lambda a, b: (a <= b) ^ (a == b)),
        ("(a > b) ^ (a != b)", COMPUTED, lambda a, b: (a > b) ^ (a != b)),
        ("lb::select(a > b, b, a)", COMPUTED, lambda a, b: torch.where(a > b, b, a)),
        ("minimum(a, b)", COMPUTED, torch.minimum),
        ("maximum(a, b)", COMPUTED, torch.maximum),
        ("abs(a)", NUMBERS, unary("abs")),
        ("isnan(a)", NUMBERS, unary("isnan")),
        ("signbit(a)", NUMBERS, unary("signbit")),
        ("copysign(a, b)", FLOATS, torch.copysign),
        ("nextafter(a, b)", FLOATS, torch.nextafter),
        *[(f"{name}(a)", FLOATS, unary(name)) for name in ("floor", "ceil", "trunc", "round")],
        ("trunc_div(a, b)", INTEGERS, dividing(torch.div, -1, rounding_mode="trunc")),
        ("floor_div(a, b)", INTEGERS, dividing(torch.div, -1, rounding_mode="floor")),
        ("remainder(a, b)", INTEGERS, dividing(torch.remainder, 0)),
        ("fmod(a, b)", INTEGERS, dividing(torch.fmod, 0)),
        ("pow(a, b)", INTEGERS, torch.pow),
        ("shift_left(a, b)", INTEGERS, torch.bitwise_left_shift),
        ("shift_right(a, b)", INTEGERS, torch.bitwise_right_shift),
        ("fma(a, b, -(a * b))", [torch.float32], lambda a, b: (a.double() * b - (a * b)).float()),
    ]
    cases = [Case(expression, dtype, eager) for expression, dtypes, eager in table for dtype in dtypes]
    for source, target in itertools.permutations(COMPUTED, 2):
        saturates = source in FLOATS and target in INTEGERS
        eager = to_integer(target) if saturates else lambda a, b, target=target: a.to(target)
        cases.append(Case(f"convert<{CPP_TYPES[target]}>(a)", source, eager))
    for storage in (torch.float16, torch.bfloat16, torch.uint8, torch.int8, torch.int16):
        source = torch.float32 if storage.is_floating_point else torch.int32
        cases.append(Case(f"narrow<{CPP_TYPES[storage]}>(a)", source, lambda a, b, s=storage: a.to(s).to(a)))
    return cases


# The errors that docs/cpu-runtime.md states, in units in the last place.
POLYNOMIALS = {
    **{"exp": 1.5, "exp2": 1.5, "expm1": 2, "log": 1, "log2": 2, "log10": 2, "log1p": 1.5},
    **{"sin": 0.6, "cos": 0.6, "tanh": 3, "erf": 1.5, "sqrt": 0.5, "rsqrt": 1.5},
}
LIBM = ["tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh", "erfc", "lgamma"]
APPROXIMATE = [
    *[Case(f"{name}(a)", torch.float32, unary(name), ulps) for name, ulps in POLYNOMIALS.items()],
    Case("sigmoid(a)", torch.float32, lambda a, b: a.sigmoid().masked_fill(a < -88.722835, 0), 3),
    Case("pow(a, b)", torch.float32, torch.pow, 0.6),
    *[Case(f"{name}(a)", torch.float32, unary(name), 8) for name in LIBM],
    *[Case(f"{name}(a, b)", torch.float32, getattr(torch, name), 2) for name in ("atan2", "hypot", "fmod")],
    *[Case(f"{name}(a)", torch.float64, unary(name), 4) for name in ("exp", "erf", "atan", "sqrt")],
    Case("pow(a, b)", torch.float64, torch.pow, 4),
]
CASES = exact_cases() + APPROXIMATE

SOURCE = r"""
#include "latebind/simd/math.h"
using namespace lb;

#define ELEMENTWISE(name, Type, ...)                                                         \
  extern "C" void name(i64 n, const Type* x, const Type* y, void* scalars, void* vectors) {  \
    using T = Type;                                                                          \
    for (i64 i = 0; i < n; i += kLanes) {                                                    \
      [[maybe_unused]] const Vec<T> a = load(x + i, AllLanes{}), b = load(y + i, AllLanes{}); \
      using Result = Lane<decltype(__VA_ARGS__)>;                                            \
      store(static_cast<Result*>(vectors) + i, __VA_ARGS__, AllLanes{});                     \
      for (i64 j = i; j < i + kLanes; ++j) {                                                 \
        [[maybe_unused]] const T a = x[j], b = y[j];                                         \
        static_cast<Result*>(scalars)[j] = __VA_ARGS__;                                      \
      }                                                                                      \
    }                                                                                        \
  }

enum Access { kContiguous, kStrided, kIndexed };

// Loads the active elements of `from` into `seen`, and stores `fresh` to those of `to`.
template <class S>
void transfer(i64 access, i64 n, i64 stride, const bool* active, const S* from, Computed<S>* seen,
              const Computed<S>* fresh, S* to) {
  const auto body = [&](i64 i, auto lanes) __attribute__((noinline)) {
    Vec<Computed<S>> loaded, stored = load(fresh + i, AllLanes{});
    if (access == kContiguous) {
      loaded = load(from + i, lanes), store(to + i, stored, lanes);
    } else if (access == kStrided) {
      loaded = load_strided(from + i * stride, stride, lanes);
      store_strided(to + i * stride, stride, stored, lanes);
    } else {
      loaded = gather(from, iota(i) * stride, lanes), scatter(to, iota(i) * stride, stored, lanes);
    }
    store(seen + i, loaded, AllLanes{});
  };
  for_lanes(0, n, [&](i64 i, auto lanes) {
    active ? body(i, lanes & load(active + i, lanes)) : body(i, lanes);
  });
}

#define MEMORY(S)                                                                                      \
  extern "C" void transfer_##S(i64 access, i64 n, i64 stride, const bool* active, const S* from,       \
                               Computed<S>* seen, const Computed<S>* fresh, S* to) {                   \
    transfer(access, n, stride, active, from, seen, fresh, to);                                        \
  }                                                                                                    \
  extern "C" void transfer_scalars_##S(i64 n, const S* from, Computed<S>* seen, const Computed<S>* fresh, \
                                       S* to) {                                                        \
    for (i64 i = 0; i < n; ++i) seen[i] = load(from + i), store(to + i, fresh[i]);                     \
  }

#define REDUCE(T)                                                                                     \
  extern "C" void reduce_##T(const T* x, T* out) {                                                    \
    const Vec<T> v = load(x, AllLanes{});                                                             \
    out[0] = reduce_sum(v), out[1] = reduce_prod(v), out[2] = reduce_max(v), out[3] = reduce_min(v);  \
  }

extern "C" int lane_count() { return kLanes; }
"""


@pytest.fixture(scope="module", params=["native", "baseline"])
def library(request: pytest.FixtureRequest) -> ctypes.CDLL:
    lines = [f"ELEMENTWISE(case{i}, {CPP_TYPES[c.dtype]}, {c.expression})" for i, c in enumerate(CASES)]
    lines += [f"MEMORY({name})" for name in CPP_TYPES.values()]
    lines += [f"REDUCE({CPP_TYPES[dtype]})" for dtype in COMPUTED]
    return build(SOURCE + "\n".join(lines), native=request.param == "native")


def random_bits(dtype: torch.dtype, count: int) -> torch.Tensor:
    if dtype == torch.bool:
        return torch.rand(count) < 0.5
    return torch.randint(256, (count * dtype.itemsize,), dtype=torch.uint8).view(dtype)


@functools.cache
def operands(dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """Every pair of special values, then random bit patterns, then values of ordinary size."""
    torch.manual_seed(0)
    if dtype.is_floating_point:
        sizes = [0, 1e-45, 1e-39, 6e-8, 1e-5, 0.5, 1, 1.5, 2, 2.5, 3, 10, 88.7, 88.8, 103, 127.9, 128, 149]
        sizes += [65504, 65520, 2**31, 2**63, 3e38, math.inf, math.nan, math.pi, math.pi / 2, 2**20]
        special = torch.tensor(sizes + [-float(size) for size in sizes], dtype=dtype)
    elif dtype != torch.bool:
        limits = torch.iinfo(dtype)
        sizes = [0, 1, 2, 3, 7, 31, 32, 33, 63, 64, 255, 2**24 + 1, 2**30, 2**31 - 1, limits.max]
        special = torch.tensor([*sizes, *(-size for size in sizes), -(2**31), limits.min], dtype=dtype)
    else:
        special = torch.tensor([False, True] * 2)

    def column(pairs: torch.Tensor) -> torch.Tensor:
        ordinary = [(torch.randn(20_000) * scale).to(dtype) for scale in (0.3, 1, 5, 50, 1e5)]
        return torch.cat([pairs, random_bits(dtype, 40_000), *ordinary])

    first, second = torch.cartesian_prod(special, special).unbind(1)
    return column(first), column(second)


def assert_identical(actual: torch.Tensor, expected: torch.Tensor, signed_zeros: bool = True) -> None:
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    if signed_zeros and expected.is_floating_point():
        assert ((actual.signbit() == expected.signbit()) | expected.isnan()).all()


def evaluate(
    library: ctypes.CDLL, case: Case, a: torch.Tensor, b: torch.Tensor, dtype: torch.dtype
) -> torch.Tensor:
    scalars, vectors = torch.empty(2, len(a), dtype=dtype)
    library[f"case{CASES.index(case)}"](*map(argument, (len(a), a, b, scalars, vectors)))
    assert_identical(vectors, scalars)
    return vectors


def ulp_error(actual: torch.Tensor, exact: torch.Tensor) -> torch.Tensor:
    rounded, limits = exact.to(actual.dtype), torch.finfo(actual.dtype)
    ulp = torch.exp2(exact.abs().clamp(limits.tiny, limits.max).log2().floor()) * limits.eps
    agrees = (actual == rounded) & ~rounded.isfinite() | actual.isnan() & exact.isnan()
    return ((actual - exact).abs() / ulp).masked_fill(agrees, 0).nan_to_num(math.inf)


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.expression}-{CPP_TYPES[case.dtype]}")
def test_elementwise(library: ctypes.CDLL, case: Case) -> None:
    a, b = operands(case.dtype)
    if not case.ulps:
        expected = case.eager(a, b)
        either_zero = case.expression.startswith(("minimum", "maximum"))
        assert_identical(evaluate(library, case, a, b, expected.dtype), expected, not either_zero)
        return
    actual, exact = evaluate(library, case, a, b, case.dtype), case.eager(a.double(), b.double())
    error = ulp_error(actual, exact)
    worst = error.argmax()
    assert error[worst] <= case.ulps, f"at {a[worst].item()}, {b[worst].item()}"
    assert (actual.signbit() == exact.signbit())[exact == 0].all()


def test_exact_powers_and_logarithms_come_out_exactly(library: ctypes.CDLL) -> None:
    def run(expression: str, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        case = next(c for c in APPROXIMATE if c.expression == expression)
        return evaluate(library, case, a, b, torch.float32)

    n = torch.arange(-16.0, 16)
    assert torch.equal(run("pow(a, b)", n, torch.full_like(n, 5)), n * n * n * n * n)
    assert torch.equal(run("log2(a)", run("exp2(a)", n, n), n), n)
    assert torch.equal(run("log10(a)", (10 ** n.double()).float(), n), n)


@pytest.mark.parametrize("dtype", CPP_TYPES, ids=CPP_TYPES.get)
def test_memory(library: ctypes.CDLL, dtype: torch.dtype) -> None:
    computed = dtype if dtype in COMPUTED else torch.float32 if dtype.is_floating_point else torch.int32
    accesses = [(0, 1), (1, 0), (1, 1), (1, 3), (2, 0), (2, 2)]
    for (access, stride), n, density in itertools.product(accesses, (0, 1, 7, 16, 67), (None, 0, 0.5, 1)):
        active = torch.ones(n, dtype=torch.bool) if density is None else torch.rand(n) < density
        rows = active.nonzero()[:, 0]
        extent = int(rows[-1]) * stride + 1 if len(rows) else 0
        source, target = fenced(random_bits(dtype, 300)[:extent]), fenced(random_bits(dtype, 300)[:extent])
        seen, fresh = random_bits(computed, 80), random_bits(computed, 80)
        expected_seen, expected_target = torch.zeros(n, dtype=computed), target.clone()
        for row in rows.tolist():
            expected_seen[row], expected_target[row * stride] = source[row * stride], fresh[row].to(dtype)
        mask = None if density is None else fenced(active)
        arguments = (access, n, stride, mask, source, seen, fresh, target)
        library[f"transfer_{CPP_TYPES[dtype]}"](*map(argument, arguments))
        assert_identical(seen[:n], expected_seen)
        assert_identical(target, expected_target)

    source, fresh = random_bits(dtype, 100_000), random_bits(computed, 100_000)
    seen, target = torch.empty_like(fresh), torch.empty_like(source)
    library[f"transfer_scalars_{CPP_TYPES[dtype]}"](
        *map(argument, (len(source), source, seen, fresh, target))
    )
    assert_identical(seen, source.to(computed))
    assert_identical(target, fresh.to(dtype))


@pytest.mark.parametrize("dtype", COMPUTED, ids=CPP_TYPES.get)
def test_horizontal_reductions(library: ctypes.CDLL, dtype: torch.dtype) -> None:
    lanes = library.lane_count()
    for lane, odd_one in itertools.product(range(lanes), (0, -9, 9, math.nan if dtype in FLOATS else 1)):
        x, out = torch.randint(1, 3, (lanes,)).to(dtype), torch.empty(4, dtype=dtype)
        x[lane] = odd_one
        library[f"reduce_{CPP_TYPES[dtype]}"](argument(x), argument(out))
        assert_identical(out, torch.stack([x.sum().to(dtype), x.prod().to(dtype), x.max(), x.min()]))
