"""Every row of the table gives eager's results with no fallback, in the interpreter and as native code.

A row runs in the first dtype that eager takes for it, and some families in one other, chosen by its place.
With LATEBIND_TEST_EXHAUSTIVE=1 it runs in them all, and every family has its gradients compared.
"""

import functools
import os

import pytest
import torch
from operators.batches import MANY, Batch, Case
from operators.table import FAMILIES

from latebind.lowering.frontend.registry import COMPLEX_RULES, RULES
from latebind.lowering.tensor_ir.dtypes import NAMES

EXHAUSTIVE = os.environ.get("LATEBIND_TEST_EXHAUSTIVE") == "1"
# In the other families, a dtype changes little but what a kernel loads and stores.
SENSITIVE_TO_DTYPE = ("arithmetic", "logic", "reductions", "order")
# Their gradients are PyTorch's formulas over operators that have rows of their own.
WITHOUT_BACKWARD_RULES = ("arithmetic", "logic", "order", "creation", "products", "complex", "linear_algebra")
# Shared memory, Python's control flow, a GPU's attention, random numbers and quantised models fit in no row.
TESTED_ELSEWHERE = (
    "aten::as_strided_scatter",
    "higher_order::latebind_",
    "latebind::python_math",
    "latebind::attention_backward",
)
MODULES_TESTED_ELSEWHERE = (".clocks", ".dropout", ".random_numbers", ".quantised")

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def accepted(cases):
    return (case for case in cases if case.eager(MANY) is not None)


@functools.cache
def main_batch(family):
    with_gradients = EXHAUSTIVE or family not in WITHOUT_BACKWARD_RULES

    def first_accepted(row):
        return next(accepted([Case(row, torch.float32, with_gradients), Case(row, torch.int64)]))

    return Batch([first_accepted(row) for row in FAMILIES[family]], late=family != "fixed_sizes")


def assert_no_faults(batch):
    faults = list(batch.faults())
    assert not faults, "\n\n".join(faults)


@pytest.mark.parametrize("family", FAMILIES)
def test_results_and_gradients(family):
    assert_no_faults(main_batch(family))


@pytest.mark.parametrize("family", FAMILIES if EXHAUSTIVE else SENSITIVE_TO_DTYPE)
@pytest.mark.parametrize("dtypes", [[dtype] for dtype in NAMES] if EXHAUSTIVE else [list(NAMES)], ids=str)
def test_other_dtypes(family, dtypes):
    cases = []
    for place, row in enumerate(FAMILIES[family]):
        turn = place % len(dtypes)
        others = [dtype for dtype in dtypes[turn:] + dtypes[:turn] if dtype != torch.float32]
        cases.append(next(accepted(Case(row, dtype) for dtype in others), None))
    assert_no_faults(Batch(list(filter(None, cases)), late=family != "fixed_sizes"))


def test_every_rule_has_a_row():
    reached = set().union(*(main_batch(family).rules_used() for family in FAMILIES))
    reached |= {x.lower for x in RULES.values() if x.lower.__module__.endswith(MODULES_TESTED_ELSEWHERE)}
    missing = [name for name, rule in RULES.items() if rule.lower not in reached]
    # A complex operator that has a real rule too is mostly that rule, once for each plane.
    missing += [
        name for name, rule in COMPLEX_RULES.items() if rule.lower not in reached and name not in RULES
    ]
    assert not [name for name in missing if not name.startswith(TESTED_ELSEWHERE)]
