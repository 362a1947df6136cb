"""Linear algebra that PyTorch cannot trace."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from latebind._capture.linalg_decompositions import are_significant, default_tolerance, holds_vectors
from latebind._capture.table import dense, form, shape_rule
from latebind._torch_private.symbols import known, read_size
from latebind._torch_private.tensor_kinds import open_transforms

_RESULTS: Any = torch.return_types  # Its stubs lack those of linalg.


@form(torch.linalg.lstsq, when=dense)
def least_squares(input: Tensor, b: Tensor, rcond: Any = None, *, driver: str | None = None) -> Any:
    """Every driver's answer is the pseudoinverse's. They differ in what else they return."""
    driver = driver or ("gelsy" if input.is_cpu else "gels")
    if driver not in ("gels", "gelsy", "gelsd", "gelss") or not input.is_floating_point():
        return NotImplemented
    are_vectors = holds_vectors(input, b)
    sides = b.unsqueeze(-1) if are_vectors else b
    rows, columns = input.shape[-2:]
    may_have_residuals = driver != "gelsy" and not known(rows <= columns)
    if may_have_residuals and sides.dim() > 2 and (driver != "gels" or not known(rows > columns)):
        return NotImplemented  # The rank of the residuals would depend on data.
    tolerance = default_tolerance(input)
    if driver == "gels" or rcond is not None:  # LAPACK takes a negative one for the machine's precision.
        given = 0.0 if driver == "gels" else rcond if rcond >= 0 else torch.finfo(input.dtype).eps / 2
        tolerance = torch.full_like(tolerance, given)
    solution = torch.linalg.pinv(input, rtol=tolerance) @ sides
    values = torch.linalg.svdvals(input.detach())
    rank = are_significant(input, values, None, tolerance).sum(-1)
    residuals = input.new_empty(0)
    if may_have_residuals:
        residuals = (input @ solution - sides).square().sum(-2)
        if not (driver == "gels" and known(rows > columns)):
            is_tall = torch.scalar_tensor(rows - columns, dtype=torch.int64, device=input.device) > 0
            has_them = is_tall if driver == "gels" else is_tall & (rank == columns)
            residuals = residuals[: read_size(has_them * residuals.shape[0])]
    solution = solution.squeeze(-1) if are_vectors else solution.mT.contiguous().mT
    rank = rank.new_empty(0) if driver == "gels" else rank
    values = values if driver in ("gelsd", "gelss") else values.new_empty(0)
    return _RESULTS.linalg_lstsq((solution, residuals, rank, values))


@form(torch.linalg.solve_ex)
def solve_ex(A: Tensor, B: Tensor, *, left: bool = True, check_errors: bool = False) -> Any:
    """PyTorch takes a batch of vectors for a matrix unless it sees that their length fits."""
    if not (left and B.dim() > 1 and holds_vectors(A, B)):
        return NotImplemented
    result, info = torch.linalg.solve_ex(A, B.unsqueeze(-1), check_errors=check_errors)
    return _RESULTS.linalg_solve_ex((result.squeeze(-1), info))


@form(torch.linalg.solve)
def solve(A: Tensor, B: Tensor, *, left: bool = True) -> Any:
    results = solve_ex(A, B, left=left, check_errors=True)
    return results if results is NotImplemented else results.result


@form(torch.linalg.matrix_rank)
def matrix_rank(input: Tensor, *, atol: Any = None, rtol: Any = None, hermitian: bool = False) -> Any:
    a = input.detach()
    values = torch.linalg.eigvalsh(a).abs() if hermitian else torch.linalg.svdvals(a)
    atol, rtol = (
        x if x is None else torch.as_tensor(x, dtype=torch.float64, device=a.device) for x in (atol, rtol)
    )
    return are_significant(a, values, atol, rtol).sum(-1)


@shape_rule(torch.ops.aten.linalg_pinv.atol_rtol_tensor)
def pseudoinverse(a: Tensor, **_: Any) -> Tensor:
    """PyTorch's asserts that the matrix has elements."""
    return a.new_empty(a.mT.shape)


@shape_rule(torch.ops.aten.linalg_lu_solve.default)
def lu_solve(lu: Tensor, pivots: Tensor, sides: Tensor, *, left: bool = True, **_: Any) -> Any:
    """PyTorch's wants to see that there are as many pivots as rows."""
    if lu.is_complex() or lu.dtype != sides.dtype or min(lu.dim(), sides.dim()) < 2:
        return NotImplemented
    batch = torch.broadcast_shapes(lu.shape[:-2], sides.shape[:-2])
    return (
        sides.new_empty(*batch, *sides.mT.shape[-2:]).mT
        if left
        else sides.new_empty(*batch, *sides.shape[-2:])
    )


def _may_be_tall_or_wide(a: Tensor) -> bool:
    """With a gradient. PyTorch's formulas would ask which."""
    is_decided = a.dim() < 2 or any(
        map(known, (a.shape[-2] > a.shape[-1], a.shape[-2] < a.shape[-1], a.shape[-2] == a.shape[-1]))
    )
    return (
        a.requires_grad
        and torch.is_grad_enabled()
        and a.is_floating_point()
        and not (is_decided or open_transforms())
    )


@form(torch.linalg.qr)
def qr(A: Tensor, mode: str = "reduced") -> Any:
    if mode != "reduced" or not _may_be_tall_or_wide(A):
        return NotImplemented
    return _RESULTS.linalg_qr(_ReducedQR.apply(A))


class _ReducedQR(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor) -> tuple[Tensor, Tensor]:
        q, r = torch.ops.aten.linalg_qr(a)
        ctx.save_for_backward(a, q, r)
        return q, r

    @staticmethod
    def backward(ctx: Any, grad_q: Tensor, grad_r: Tensor) -> Tensor:
        a, q, r = ctx.saved_tensors
        inner = torch.arange(q.shape[-1], device=a.device)
        beyond = grad_r * (torch.arange(a.shape[-1], device=a.device) >= q.shape[-1])
        grad_q, square = grad_q + a @ beyond.mT, r.index_select(-1, inner)
        mixed = (square @ grad_r.index_select(-1, inner).mT - grad_q.mT @ q).tril()
        symmetric = mixed + mixed.tril(-1).mT
        first = torch.linalg.solve_triangular(square.mT, grad_q + q @ symmetric, upper=False, left=False)
        return (q @ beyond).index_add(-1, inner, first)


@form(torch.linalg.svd)
def svd(A: Tensor, full_matrices: bool = True, *, driver: str | None = None) -> Any:
    if not _may_be_tall_or_wide(A):
        return NotImplemented
    return _RESULTS.linalg_svd(_SVD.apply(A, full_matrices))


def _quotient(top: Tensor, bottom: Tensor) -> Tensor:
    """An unused result has a gradient of zeros, which equal or zero singular values must not spoil."""
    return (top / bottom).where(top != 0, 0)


class _SVD(torch.autograd.Function):
    """The terms of a tall and of a wide matrix are both computed, and one is dropped."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, full_matrices: bool) -> tuple[Tensor, ...]:
        results = tuple(torch.ops.aten._linalg_svd(a, full_matrices))
        ctx.save_for_backward(*results)
        return results

    @staticmethod
    def backward(ctx: Any, grad_u: Tensor, grad_s: Tensor, grad_vh: Tensor) -> tuple[Tensor, None]:
        u, s, vh = ctx.saved_tensors
        inner = torch.arange(s.shape[-1], device=s.device)
        u, grad_u, v, grad_v = (x.index_select(-1, inner) for x in (u, grad_u, vh.mT, grad_vh.mT))
        across, down = s.unsqueeze(-2), s.unsqueeze(-1)
        of_u, of_v = u.mT @ grad_u, v.mT @ grad_v
        turning = _quotient(
            (of_u - of_u.mT) * across + down * (of_v - of_v.mT), across * across - down * down
        )
        within = u @ turning.where(inner[:, None] != inner, grad_s.unsqueeze(-1)) @ v.mT
        excess = torch.scalar_tensor(u.shape[-2] - v.shape[-2], dtype=torch.int64, device=s.device)
        tall = _quotient(grad_u - u @ of_u, across) @ v.mT
        wide = u @ _quotient(grad_v - v @ of_v, across).mT
        return within + tall.where(excess > 0, 0) + wide.where(excess < 0, 0), None
