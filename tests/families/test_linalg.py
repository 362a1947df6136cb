"""Factorisations and solvers. Vectors may differ in sign, so the tests compare what they rebuild."""

import pytest
import torch
from families.routes import ROUTES, check, masked_calls
from torch import linalg
from whole_frame.harness import Compiled

import latebind
from latebind.lowering.tensor_ir import ir
from support import assert_agrees


def svd(a):
    u, values, vh = linalg.svd(a, full_matrices=False)
    return values, (u * values[..., None, :].square()) @ vh


def eigh(a):
    values, vectors = linalg.eigh(a, "U")
    return values, (vectors * values[..., None, :].square()) @ vectors.mT


def solvers(a):
    factor = linalg.cholesky(a, upper=True)
    solved = linalg.solve(a, a.sum(-1).sin()), linalg.solve(a + a.triu(), a.sin(), left=False), linalg.inv(a)
    by_factor = (
        linalg.solve_triangular(factor, a.sin(), upper=True),
        torch.cholesky_solve(a.cos(), factor, True),
    )
    return solved, by_factor, linalg.det(a + a.tril()), *linalg.slogdet(-a), *linalg.lu(a.flip(-1))


def spectra(a):
    return svd(a), eigh(a), linalg.svdvals(a), linalg.eigvalsh(a), linalg.pinv(a, hermitian=True)


def fits(a):
    fitted = linalg.lstsq(a, a.sin()[..., :2])
    return (
        svd(a),
        [x.abs() for x in linalg.qr(a)],
        linalg.pinv(a),
        fitted.solution,
        fitted.rank,
        linalg.matrix_rank(a),
    )


def positive_definite(a):
    return a @ a.mT + torch.eye(a.shape[-2])


MATRICES = {
    "a late batch": lambda x: positive_definite(x.view(-1, 3, 3)),
    "a late order": positive_definite,
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("shape", MATRICES)
@pytest.mark.parametrize("function", [solvers, spectra])
def test_square_matrices(function, shape, route):
    check(lambda x, keep: function(MATRICES[shape](x[keep])), route, masked_calls(9))


@pytest.mark.parametrize("route", ROUTES)
def test_a_matrix_that_is_tall_or_wide_by_its_data(route):
    check(lambda x, keep: fits(x[keep]), route, masked_calls(counts=(5, 1, 2, 3)))


def test_a_singular_matrix_raises_eagers_error():
    def inverse(x):
        return linalg.inv(x)

    compiled = Compiled(inverse)
    assert_agrees(compiled, inverse, [(torch.eye(3),), (torch.ones(3, 3),)])
    assert not compiled.ops(ir.Fallback)


def test_a_gradient_with_no_formula_at_a_late_size_runs_in_eager_under_its_own_name():
    def factors(x, keep):
        return linalg.lu(x[keep])[1]

    x, keep = masked_calls()[0]
    explanation = latebind.explain(factors, x.requires_grad_(), keep)
    assert [each.name for each in explanation.fallbacks] == ["graph 2: the gradient of linalg_lu"]


@pytest.mark.slow
def test_the_kernels_on_small_and_large_matrices():
    """Beyond an order of 16 the SVD changes its method, and beyond 64 the host's LAPACK serves."""

    def everything(a, tall):
        return (
            solvers(a),
            spectra(a),
            fits(tall),
            fits(tall.mT),
            linalg.lu(tall)[1:],
            linalg.svd(tall).U.shape,
        )

    def call(batch, n):
        return positive_definite(torch.randn(batch, n, n) / n), torch.randn(batch, n + 2, n)

    calls = [call(*sizes) for sizes in ((2, 5), (400, 3), (2, 20), (2, 70))]
    a, tall = calls[0]
    calls += [(-a, tall), (a * 0, tall), (a, tall * torch.nan)]
    compiled = torch.compile(everything, backend="latebind", dynamic=True, options={"fallback": "error"})
    assert_agrees(compiled, everything, calls, rtol=5e-3, atol=5e-3)


def test_a_matrix_that_is_square_only_in_its_branch():
    def solved_if_square(x, keep):
        a = x[keep]
        if len(a) != 3:
            return a.sum(0)
        lu, pivots, _ = torch.linalg.lu_factor_ex(a)
        column, vector = torch.linalg.lu_solve(lu, pivots, x[:3, :1]), torch.linalg.solve(a[None], x[None, 0])
        return column[:, 0] + vector[0] + torch.eye(5 - len(a)).sum()

    check(solved_if_square, "export")
