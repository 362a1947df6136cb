"""Inverses, determinants and solvers, in terms of the factorisations that have rules."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from latebind._capture.table import Function
from latebind._torch_private.decompositions import OpOverload
from latebind._torch_private.probing import outside_tracing
from latebind._torch_private.symbols import known, require_all

aten = torch.ops.aten


def linalg_decompositions() -> dict[OpOverload, Function]:
    real: dict[OpOverload, Function] = {
        aten._linalg_det.default: _determinant,
        aten._linalg_slogdet.default: _log_determinant,
        aten._linalg_solve_ex.default: _solve,
        aten.cholesky_inverse.default: _cholesky_inverse,
        aten.cholesky_solve.default: _cholesky_solve,
        aten.linalg_inv_ex.default: _inverse,
        aten.linalg_lu.default: _lu,
        aten.linalg_pinv.atol_rtol_tensor: _pseudoinverse,
        aten.triangular_solve.default: _triangular_solve,
    }
    table: dict[OpOverload, Function] = {
        op: functools.partial(_on_real_cpu, rule) for op, rule in real.items()
    }
    return table | {aten._linalg_check_errors.default: _check_errors}


def _on_real_cpu(decomposition: Function, a: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Elsewhere the parts would run in ATen, and the whole is faster there."""
    return decomposition(a, *args, **kwargs) if a.is_cpu and a.is_floating_point() else NotImplemented


def _check_errors(info: Tensor, api_name: str, *, is_matrix: bool = False) -> None:
    problem = (
        "the input is not positive-definite" if "cholesky" in api_name else "the input matrix is singular"
    )
    kind = RuntimeError if "lu_factor" in api_name else torch.linalg.LinAlgError
    require_all(info == 0, f"{kind.__name__}: {api_name}: {problem}")


@functools.cache
def _factors_the_transpose(op: OpOverload) -> bool:
    """Some releases spare a copy of a contiguous matrix that way, and their gradient formulas rely on it."""
    with outside_tracing():
        a = torch.tensor([[4.0, 2.0], [1.0, 4.0]], device="cpu")
        results = op(a, a)[:-1] if op is aten._linalg_solve_ex.default else op(a)
        return bool(results[-2][0, 1] == 1)


def _factored(op: OpOverload, a: Tensor) -> tuple[Tensor, Tensor, Tensor, bool]:
    is_transposed = _factors_the_transpose(op) and a.is_contiguous()
    lu, pivots, info = aten.linalg_lu_factor_ex(a.mT if is_transposed else a)
    return lu, pivots, info, is_transposed


def _parity(pivots: Tensor) -> Tensor:
    exchanged = pivots != torch.arange(1, pivots.shape[-1] + 1, device=pivots.device)
    return 1 - 2 * (exchanged.sum(-1) % 2)


def _determinant(a: Tensor) -> tuple[Tensor, ...]:
    lu, pivots, *_ = _factored(aten._linalg_det.default, a)
    return lu.diagonal(0, -2, -1).prod(-1) * _parity(pivots), lu, pivots


def _log_determinant(a: Tensor) -> tuple[Tensor, ...]:
    lu, pivots, *_ = _factored(aten._linalg_slogdet.default, a)
    diagonal = lu.diagonal(0, -2, -1)
    return diagonal.sign().prod(-1) * _parity(pivots), diagonal.abs().log().sum(-1), lu, pivots


def holds_vectors(a: Tensor, sides: Tensor) -> bool:
    """NumPy's rule for telling a batch of right-hand sides that are vectors from a matrix of them."""
    if sides.dim() == 1 or a.dim() != sides.dim() + 1:
        return sides.dim() == 1
    is_one_batch = all(known(x == y) for x, y in zip(a.shape[:-2], sides.shape[:-1], strict=True))
    return is_one_batch and not known(
        a.shape[-2] != sides.shape[-1]
    )  # The solver checks that they are equal.


def _solve(a: Tensor, sides: Tensor, *, left: bool = True, check_errors: bool = False) -> tuple[Tensor, ...]:
    lu, pivots, info, is_transposed = _factored(aten._linalg_solve_ex.default, a)
    if check_errors:
        _check_errors(info, "torch.linalg.solve_ex")
    are_vectors = holds_vectors(a, sides)
    columns = sides.unsqueeze(-1) if are_vectors else sides
    result = aten.linalg_lu_solve(lu, pivots, columns, left=left, adjoint=is_transposed)
    return result.squeeze(-1) if are_vectors else result, lu, pivots, info


def _identity_like(a: Tensor) -> Tensor:
    steps = torch.arange(a.shape[-1], device=a.device)
    return (steps[:, None] == steps).to(a.dtype).expand(a.shape)


def _inverse(a: Tensor, *, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    lu, pivots, info = aten.linalg_lu_factor_ex(a)
    if check_errors:
        _check_errors(info, "linalg.inv_ex")
    return aten.linalg_lu_solve(lu, pivots, _identity_like(a)), info


def _lu(a: Tensor, *, pivot: bool = True) -> Any:
    return aten.lu_unpack(*aten.linalg_lu_factor_ex(a)[:2]) if pivot else NotImplemented


def _cholesky_solve(sides: Tensor, factor: Tensor, upper: bool = False) -> Tensor:
    lower = factor.mT if upper else factor
    halfway = aten.linalg_solve_triangular(lower, sides, upper=False)
    return aten.linalg_solve_triangular(lower.mT, halfway, upper=True)


def _cholesky_inverse(factor: Tensor, upper: bool = False) -> Tensor:
    _check_errors(factor.diagonal(0, -2, -1) == 0, "torch.linalg.inv of a factor")
    return _cholesky_solve(_identity_like(factor), factor, upper)


def _triangular_solve(
    sides: Tensor, a: Tensor, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> tuple[Tensor, Tensor]:
    matrix = a.mT if transpose else a
    result = aten.linalg_solve_triangular(
        matrix, sides, upper=upper != transpose, unitriangular=unitriangular
    )
    return result, a.expand(*result.shape[:-2], *a.shape[-2:]).mT.clone(
        memory_format=torch.contiguous_format
    ).mT


def default_tolerance(a: Tensor) -> Tensor:
    """Singular values below this share of the largest count as zero."""
    longer = torch.sym_max(a.shape[-2], a.shape[-1])
    return torch.scalar_tensor(longer, dtype=torch.float64, device=a.device) * torch.finfo(a.dtype).eps


def are_significant(a: Tensor, values: Tensor, atol: Tensor | None, rtol: Tensor | None) -> Tensor:
    """Which of the matrix's singular values do not count as zero."""
    if rtol is None:
        rtol = default_tolerance(a) if atol is None else torch.where(atol > 0, 0, default_tolerance(a))
    threshold = rtol * torch.nn.functional.pad(values, (0, 1)).amax(-1)
    return values > (threshold if atol is None else torch.maximum(atol, threshold)).unsqueeze(-1)


def _pseudoinverse(
    a: Tensor, *, atol: Tensor | None = None, rtol: Tensor | None = None, hermitian: bool = False
) -> Tensor:
    if hermitian:
        values, u = aten._linalg_eigh(a)
        vh = u.mT
    else:
        u, values, vh = aten._linalg_svd(a)
    inverted = torch.where(are_significant(a, values.abs(), atol, rtol), values.reciprocal(), 0)
    return (vh.mT * inverted.unsqueeze(-2)) @ u.mT
