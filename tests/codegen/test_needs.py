"""Generated C++ says what it needs from the toolchain."""

import pytest
import torch

from latebind.codegen.cpp import print_program
from latebind.codegen.needs import Needs

BASIC = ("latebind/program/loops.h", "latebind/program/program.h")
WITH_MATMUL = tuple(sorted([*BASIC, "latebind/kernels/products/matmul.h"]))


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: x.double() + 1, Needs(BASIC, float64_routines=False)),
        (lambda x: x @ x.T, Needs(WITH_MATMUL, float64_routines=False)),
        (lambda x: x.double() @ x.double().T, Needs(WITH_MATMUL, float64_routines=True)),
    ],
)
def test_only_what_a_program_calls_is_built(plan, function, expected):
    assert print_program(plan("cpu", function, torch.randn(40, 50))).needs == expected
