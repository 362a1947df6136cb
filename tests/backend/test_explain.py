import re

import pytest
import torch
from expecttest import assert_expected_inline

import latebind


def summarise(x, rows):
    total = x[x > 0].sum()
    kept = x[x < 0]
    return kept + total, x.new_ones(rows.item())


def test_the_report():
    explanation = latebind.explain(summarise, torch.randn(9), torch.tensor(3))
    first = summarise.__code__.co_firstlineno
    report = re.sub(r"test_explain.py:(\d+)", lambda found: f"line {int(found[1]) - first}", str(explanation))
    assert_expected_inline(
        report,
        """\
latebind compiled 1 graph.
Run-time sizes:
  u0  line 1  removed by fusion
  u1  line 2  rows kept, at most s0
  u2  line 3  computed, no bound
  u3  line 3  computed, at most u2
Kernels:
  filter_0  line 2  over [s0]
  map_1     line 3  over [floor_div(s0 + 8191, 8192)], with 1 masked reduction
  map_2     line 3  over [u1], with 1 reduction
  map_3     line 3  over [u3]
Fallbacks to ATen: none""",
    )
    assert "filter(" in explanation.ir
    assert "latebind_program" in explanation.source


def test_explaining_changes_neither_arguments_nor_buffers():
    class Counting(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.seen = torch.nn.Buffer(torch.zeros(()))

        def forward(self, x):
            self.seen.add_((x > 0).sum())
            return x.mul_(2)

    model, x = Counting(), torch.ones(4)
    assert latebind.explain(model, x).graphs == 1
    assert model.seen == 0
    assert x.tolist() == [1] * 4


@pytest.mark.parametrize(
    ("options", "message"),
    [({"freez": True}, "Did you mean 'freeze'"), ({"fallback": "never"}, "Use one of 'allow', 'error'")],
)
def test_a_wrong_option_says_what_to_do(options, message):
    with pytest.raises(latebind.CompileError, match=message):
        latebind.explain(summarise, torch.randn(9), torch.tensor(3), options=options)
    with pytest.raises(Exception, match=message):
        torch.compile(torch.sin, backend="latebind", options=options)(torch.randn(3))
