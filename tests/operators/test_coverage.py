"""Every core operator is accounted for, and the manual's table says what the registry does."""

import pytest
import torch
import torch.nn.functional as F
from operators import operator_table

from latebind.lowering.frontend.registry import COMPLEX_RULES, RULES
from support import Interpreted, assert_agrees

aten = torch.ops.aten


def test_every_core_operator_has_a_lowering_or_a_reason():
    assert not [op for op in operator_table.core_operators() if operator_table.core_way(op) is None]
    assert not [name for name in operator_table.CORE_WITHOUT_A_RULE if f"aten::{name}" in RULES]


def test_core_operators_without_a_rule_need_no_fallback():
    def function(x, mean, variance):
        images, window = x.view(2, 3, 2, 2), x[1:]
        return (
            aten.avg_pool1d(x, [2]),
            aten.adaptive_avg_pool1d(x, [3]),
            aten.upsample_bilinear2d.vec(images, [3, 3], False, None),
            aten.upsample_nearest2d.vec(images, [3, 3], None),
            aten.var.dim(x, [0]),
            F.fold(x.view(1, 4, 6), (3, 4), 2),
            aten._native_batch_norm_legit(images, None, None, mean, variance, True, 0.1, 1e-5),
            aten._native_batch_norm_legit.no_stats(images, None, None, True, 0.1, 1e-5),
            window.as_strided((2, 2), (1, window.stride(0)), 1),
            torch.atan2(x, x + 1, out=torch.empty_like(x)),
            x + x.is_contiguous(),
        )

    compiled, arguments = Interpreted(function), (torch.randn(2, 3, 4), torch.zeros(3), torch.ones(3))
    for x in arguments:
        torch._dynamo.mark_static(x)
    assert_agrees(compiled, function, [arguments])
    assert len(compiled.programs) == 1
    assert not compiled.fallbacks


@pytest.mark.parametrize(
    ("name", "ways"),
    [
        ("add.Tensor", ("native", "native")),
        ("addmm", ("library", "library")),
        ("median.dim", ("library", "library")),
        ("_fft_r2c", ("library", "library")),
        ("rand", ("library", "fallback")),
    ],
)
def test_the_table_finds_a_rules_routines(name, ways):
    assert operator_table.ways({**COMPLEX_RULES, **RULES}[f"aten::{name}"]) == ways


@pytest.mark.skipif(not torch.__version__.startswith("2.14"), reason="the page lists 2.14's decompositions")
def test_the_table_is_current():
    advice = "run PYTHONPATH=tests python -m operators.operator_table"
    assert operator_table.PAGE.read_text() == operator_table.page(), advice
