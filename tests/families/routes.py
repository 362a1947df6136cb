"""Runs a function of a matrix and a mask on each route, with no fallback, at several counts of kept rows."""

import pytest
import torch
from export.harness import Lowered, reloaded, varying
from whole_frame.harness import Compiled

import latebind
from latebind.lowering.tensor_ir import ir
from support import assert_agrees, assert_same_outcome, attempt

TOLERANCE = {"rtol": 1e-3, "atol": 1e-3}
# Training compiles forward too, and takes longer.
ROUTES = ["export", pytest.param("training", marks=pytest.mark.slow)]


def masked_calls(width=3, counts=(5, 0, 1, 3)):
    return [(torch.randn(6 + n, width) / 2, torch.randperm(6 + n) < kept) for n, kept in enumerate(counts)]


def check(function, route, calls=None):
    calls = calls or masked_calls()
    if route == "export":
        program = latebind.export(function, calls[0], dynamic_shapes=varying(calls))
        return assert_agrees(Lowered(reloaded(program)), function, calls, **TOLERANCE)
    # Some of these operators compile themselves in eager, so eager goes first.
    expected = [attempt(function, args, route == "training") for args in calls]
    assert not isinstance(expected[0], Exception), expected[0]
    torch._dynamo.reset()
    compiled = Compiled(function, dynamic=True)
    for args, outcome in zip(calls, expected, strict=True):
        assert_same_outcome(attempt(compiled, args, route == "training"), outcome, **TOLERANCE)
    assert len(compiled.programs) == 1 + (route == "training")
    assert not [(op.target, op.reason) for op in compiled.ops(ir.Fallback)]
