"""Linear algebra. Every matrix is one of a contiguous batch, [B, M, N], and lies in columns."""

from __future__ import annotations

import torch
from torch import Tensor

from latebind.lowering.library.registry import Shapes, routine


@routine("kernels/linalg/lu.h", on_gpu=False)
def lu_factor(_: Shapes, a: Tensor) -> list[Tensor]:
    """Both factors in one matrix, the pivots and the status, all as LAPACK gives them."""
    return list(torch.linalg.lu_factor_ex(a))


@routine("kernels/linalg/pivots.h", on_gpu=False, failure="pivots must be between 1 and the number of rows")
def pivoted_order(shapes: Shapes, pivots: Tensor) -> list[Tensor]:
    """Which row stands in each place once the exchanges are made."""
    batch, rows = shapes[0]
    if ((pivots < 1) | (pivots > rows)).any():
        raise RuntimeError("pivots must be between 1 and the number of rows")
    order = torch.arange(rows).repeat(batch, 1)
    for own, exchanges in zip(order, pivots.tolist(), strict=True):
        for row, other in enumerate(exchanges):
            own[[row, other - 1]] = own[[other - 1, row]]
    return [order]


@routine("kernels/linalg/cholesky.h", on_gpu=False)
def cholesky(_: Shapes, a: Tensor) -> list[Tensor]:
    """The factor and LAPACK's status. Only the lower triangles mean anything."""
    return list(torch.linalg.cholesky_ex(a))


@routine("kernels/linalg/triangular.h", on_gpu=False)
def solve_lower(_: Shapes, a: Tensor, b: Tensor) -> list[Tensor]:
    return [torch.linalg.solve_triangular(a, b, upper=False)]


@routine("kernels/linalg/qr.h", on_gpu=False)
def qr(shapes: Shapes, a: Tensor) -> list[Tensor]:
    """The first columns of Q, and a matrix like `a` whose upper triangle is R. It takes float64."""
    q, r = torch.linalg.qr(a, "complete")
    return [q[..., : shapes[0][2]], r]


@routine("kernels/linalg/eigh.h", on_gpu=False)
def eigh(shapes: Shapes, a: Tensor) -> list[Tensor]:
    """The values, whether the method failed, and the vectors if there is a third result. It takes float64."""
    failed = ~a.tril().isfinite().flatten(1).all(1)
    values, vectors = torch.linalg.eigh(a.masked_fill(failed[:, None, None], 0))
    return [values, failed.int(), vectors][: len(shapes)]


@routine("kernels/linalg/svd.h", on_gpu=False)
def svd(shapes: Shapes, a: Tensor, full: bool) -> list[Tensor]:
    """The values, whether there is a NaN, and U and V if there are four results. It takes float64."""
    is_bad = ~a.isfinite().flatten(1).all(1)[:, None, None]
    u, values, vh = torch.linalg.svd(a.masked_fill(is_bad, 0), full)
    u, values, v = (x.masked_fill(is_bad, torch.nan) for x in (u, values[:, None], vh.mT))
    return [values[:, 0], a.isnan().flatten(1).any(1).int(), u, v][: len(shapes)]
