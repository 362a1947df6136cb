"""Every common operator takes a size that comes from a mask, or is refused with the user's line."""

import os

import pytest
from capture.sweep import check_operator
from capture.sweep_table import OPERATORS, RAISES_RUNTIME_ERROR, REFUSED

from latebind.lowering.errors import CaptureError

pytestmark = pytest.mark.filterwarnings("ignore:(?!latebind):UserWarning")
# The gradients of these take a path of our own, so they are always compared.
GRADIENT_FORMS = (
    "batch_norm",
    "cumsum",
    "kron",
    "linear",
    "masked_select",
    "prod_dim",
    "std_dim",
    "var_mean",
)
ALL_GRADIENTS = os.environ.get("LATEBIND_TEST_GRADIENTS") == "all"


@pytest.mark.parametrize("dim", [0, 1], ids=["leading", "trailing"])
@pytest.mark.parametrize("name", OPERATORS)
def test_operator(name, dim):
    if (name, dim) in REFUSED:
        with pytest.raises(CaptureError, match=r"sweep_table.py:\d+"):
            check_operator(OPERATORS[name], dim)
    else:
        instead = RuntimeError if (name, dim) in RAISES_RUNTIME_ERROR else None
        check_operator(OPERATORS[name], dim, ALL_GRADIENTS or name in GRADIENT_FORMS, instead)
