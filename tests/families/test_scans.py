"""`scan`, `associative_scan`, `map` and `flex_attention`, which become loops."""

import pytest
import torch
from export.harness import Lowered
from families.routes import ROUTES, check, masked_calls
from torch._higher_order_ops import associative_scan, scan
from torch._higher_order_ops import map as map_rows
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import latebind
from latebind.lowering.library import ROUTINES

WEIGHT = torch.randn(3, 3)


def recurrence(x):
    return scan(lambda state, row: ((state @ WEIGHT + row).tanh(), state * row), torch.zeros(3), x)


def backwards_over_columns(x):
    def step(state, pair):
        return {"sum": state["sum"] + pair[0]}, (state["sum"] * pair[1], pair[0] * 2)

    return scan(step, {"sum": x.sum(0)}, (x.T, x.T.sin()), dim=1, reverse=True)


def decays(x):
    def combine(a, b):
        return a[0] * b[0], a[1] * b[0] + b[1]

    return associative_scan(combine, (x.sigmoid(), x), 0, reverse=True, combine_mode="generic")


def mapped(x):
    return map_rows(lambda row, weight: (row @ weight, row.sum()), x, WEIGHT)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("function", [recurrence, backwards_over_columns, decays, mapped])
def test_scans(function, route):
    check(lambda x, keep: function(x[keep]), route, masked_calls(counts=(5, 1, 0)))


def test_a_scan_in_a_program_from_torch_export():
    class Model(torch.nn.Module):
        def forward(self, x):
            return backwards_over_columns(x)

    x = torch.randn(3, 3)
    torch.testing.assert_close(Lowered(torch.export.export(Model(), (x,)))(x), Model()(x))


def within_documents(x, documents, block=2):
    def same_document(batch, head, row, column):
        return (documents[row] == documents[column]) & (column <= row)

    def nearby(score, batch, head, row, column):
        return score.tanh() - WEIGHT[head][0] * (row - column)

    mask = create_block_mask(same_document, None, None, len(x), len(x), device="cpu", BLOCK_SIZE=block)
    q = torch.stack([x, -x])[None]
    return flex_attention(q, q.sin()[:, :1], q.cos()[:, :1], nearby, mask, enable_gqa=True)


@pytest.mark.parametrize("route", ["export", pytest.param("compile", marks=pytest.mark.slow)])
def test_flex_attention_over_packed_documents(route):
    def attend(x, keep):
        return within_documents(x[keep], (x[keep, 0] > 0).cumsum(0))

    check(attend, route, masked_calls(16, (5, 1, 4)))


def test_flex_attention_visits_only_the_tiles_that_the_mask_leaves(monkeypatch):
    x, documents = torch.randn(16, 16), torch.arange(16) // 4
    run = Lowered(latebind.export(lambda x, ids: within_documents(x, ids, 4), (x, documents), check=False))
    products, reference = [], ROUTINES["matmul"].reference

    def counting(shapes, **arguments):
        products.append(shapes)
        return reference(shapes, **arguments)

    monkeypatch.setitem(vars(ROUTINES["matmul"]), "reference", counting)
    torch.testing.assert_close(run(x, documents), within_documents(x, documents))
    assert len(products) == 2 * 4  # of the 16 tiles, those on the diagonal
