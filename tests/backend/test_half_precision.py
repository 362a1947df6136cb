"""bfloat16 products against eager, with the processor's instructions for them and without."""

import itertools

import pytest
import torch
import torch.nn.functional as F

import latebind
from support import assert_agrees


def small(*shape):
    """Integers whose sums of products are exact in any order."""
    return torch.randint(-2, 3, shape).bfloat16()


def products(a, b, bias):
    layouts = itertools.product((a, a.mT.contiguous().mT), (b, b.mT.contiguous().mT))
    return [x @ y for x, y in layouts], a[:, :, 1:] @ b[:, 1:], F.linear(a, b[0].T, bias).relu()


@pytest.mark.parametrize("route", ["compile", pytest.param("baseline package", marks=pytest.mark.slow)])
def test_products_in_every_layout(route, tmp_path, monkeypatch):
    sizes = (2, 7, 10, 70), (2, 200, 601, 130), (3, 2, 2, 2)
    calls = [(small(batch, m, k), small(batch, k, n), small(n)) for batch, m, k, n in sizes]
    if route == "compile":
        compiled = torch.compile(products, backend="latebind", fullgraph=True, dynamic=True)
    else:
        monkeypatch.setenv("LATEBIND_CPU_LEVEL", "x86-64")
        shapes = [dict.fromkeys(range(x.dim()), torch.export.Dim.AUTO) for x in calls[0]]
        program = latebind.export(products, calls[0], dynamic_shapes=tuple(shapes))
        compiled = latebind.load(latebind.package(program, tmp_path / "model.lbp"))
    assert_agrees(compiled, products, calls, rtol=0, atol=0)


def test_the_operands_are_not_widened():
    explanation = latebind.explain(F.linear, small(9, 16), small(32, 16))
    assert [kernel.name for kernel in explanation.kernels] == ["bfloat16_matmul", "map_0"]
