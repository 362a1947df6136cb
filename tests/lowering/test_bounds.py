"""Bounds stay true as passes remove sizes."""

import pytest
import torch

from latebind.lowering.frontend.builder import Builder
from latebind.lowering.passes.dead_code import remove_dead_code
from latebind.lowering.tensor_ir import ir
from latebind.lowering.tensor_ir.verifier import InvalidProgram, verify


def test_a_bound_outlives_the_size_that_it_named():
    b = Builder()
    x = b.value([b.symbol(prefix="s")], torch.float32)
    b.block.params = [x]
    count = b.filter(x.numel, lambda i: x[i] > 0).numel
    smaller = b.define(b.full((), torch.int64, x[0])[()], lower=0, upper=count)
    b.add(ir.Yield([], [b.full([smaller], torch.float32, 1)]))
    program = ir.Program(b.block)
    remove_dead_code(program)
    assert smaller.upper == x.numel
    verify(program)

    smaller.upper = count
    with pytest.raises(InvalidProgram, match="the bound of u1 names"):
        verify(program)
