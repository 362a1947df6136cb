"""Sparse tensors that a program builds."""

import pytest
import torch
from families.routes import ROUTES, check, masked_calls

import latebind

DENSE = torch.randn(4, 4)


def adjacency(x):
    """It has repeated places."""
    return torch.sparse_coo_tensor((x[:, :2].abs() * 4).long().clamp(max=3).T, x[:, 2], (4, 4))


def coordinates(x):
    a = adjacency(x)
    unique = a.coalesce()
    products = (
        torch.sparse.mm(unique, DENSE),
        a @ DENSE,
        DENSE @ a,
        torch.sparse.mm(x.relu().to_sparse(), DENSE[:3]),
    )
    sums = torch.sparse.sum(a), torch.sparse.sum(a, 1).to_dense(), (a * 2 + a.t()).to_dense()
    return products, sums, unique.indices(), unique.values(), torch.sparse.softmax(a, 1).to_dense()


def compressed_rows(x):
    a = adjacency(x).coalesce().to_sparse_csr()
    doubled = torch.sparse_csr_tensor(a.crow_indices(), a.col_indices(), a.values() * 2, (4, 4))
    return a @ DENSE, a.crow_indices(), doubled.to_dense()


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("function", [coordinates, compressed_rows])
def test_sparse_tensors(function, route):
    check(lambda x, keep: function(x[keep]), route)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: adjacency(x).index_select(0, x[0].long()), "`index_select` on a sparse"),
        (adjacency, "Sparse"),
    ],
)
def test_what_is_not_traced_is_refused(function, message):
    with pytest.raises(latebind.CaptureError, match=message):
        latebind.export(function, (torch.randn(5, 3),))


def test_a_compiled_function_may_return_one():
    x = masked_calls()[0][0]
    torch.testing.assert_close(torch.compile(adjacency, backend="latebind")(x), adjacency(x))
