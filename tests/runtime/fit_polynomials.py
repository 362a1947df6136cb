"""Prints the coefficients in ``math.h`` and ``epilogue.cpp``, lowest power first. Run it to refit."""

import math
from collections.abc import Callable

import numpy as np

Function = Callable[[np.ndarray], np.ndarray]


def fit(
    name: str, target: Function, weight: Function, low: float, high: float, terms: int, dtype: type
) -> None:
    """Minimises the largest weighted error, rounding one coefficient at a time and refitting the rest."""
    x = (low + high) / 2 + (high - low) / 2 * np.cos(np.pi * (np.arange(2000) + 0.5) / 2000)
    x = x[np.abs(x) > 1e-4]
    basis = np.vander(x, terms, increasing=True) * weight(x)[:, None]
    residual = target(x) * weight(x)
    coefficients = []
    for term in range(terms):
        emphasis = np.ones_like(x)
        for _ in range(200):  # Lawson's iteration: least squares that converge to the minimax fit.
            root = np.sqrt(emphasis)
            solution = np.linalg.lstsq(basis[:, term:] * root[:, None], residual * root)[0]
            emphasis *= np.abs(basis[:, term:] @ solution - residual) + 1e-30
            emphasis /= emphasis.sum()
        coefficients.append(dtype(solution[0]))
        residual = residual - basis[:, term] * float(coefficients[-1])
    suffix = "f" if dtype is np.float32 else ""
    print(f"{name} ({np.abs(residual).max():.1e}):", ", ".join(f"{c!s}{suffix}" for c in coefficients))


def main() -> None:
    erf, erfc = np.vectorize(math.erf), np.vectorize(math.erfc)
    f32, f64, sqrt = np.float32, np.float64, np.sqrt
    fit("expm1", lambda r: (np.expm1(r) - r) / r**2, lambda r: r**2 / np.expm1(r), -0.347, 0.347, 5, f32)
    for terms, dtype in ((6, f32), (7, f64)):
        fit("exp2", lambda r: (2**r - 1) / r, lambda r: r / 2**r, -0.5, 0.5, terms, dtype)
    fit(
        "log1p",
        lambda f: (np.log1p(f) - f + f**2 / 2) / f**3,
        lambda f: f**3 / np.log1p(f),
        *(-0.293, 0.4143, 8, f32),
    )
    fit("log2", lambda z: 2 * np.arctanh(sqrt(z)) / sqrt(z) / np.log(2), np.ones_like, 0, 0.0295, 5, f64)
    fit("sin", lambda z: (np.sin(sqrt(z)) / sqrt(z) - 1) / z, lambda z: z, 0, 2.4675, 5, f64)
    fit("erf near", lambda z: erf(sqrt(z)) / sqrt(z) - 1, np.ones_like, 0, 0.875**2, 6, f32)
    fit("erf far", lambda t: np.log2(erfc(t + 0.875)), lambda t: erfc(t + 0.875), 0, 3.125, 7, f32)
    tail = np.vectorize(lambda x: math.erfc(x / math.sqrt(2)) / 2)
    fit("gelu", lambda x: np.log2(tail(x)), lambda x: tail(x) + 1e-7, 0, 6, 9, f32)


if __name__ == "__main__":
    main()
