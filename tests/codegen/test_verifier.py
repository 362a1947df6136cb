"""The verifier of the loop IR rejects what a faulty scheduler would make."""

import pytest
import torch

from latebind.codegen.loops import statements as s
from latebind.codegen.loops.terms import ALL_LANES, ONE, ZERO, Buffer, Literal, Local, Read
from latebind.codegen.loops.verifier import InvalidLoops, verify_kernel

SOURCE, RESULT = Buffer("in", torch.float32), Buffer("out", torch.float32, is_written=True)
INDEX, VALUE = Local("i"), Local("v", torch.float32)
LOAD = s.Let(VALUE, Read(SOURCE, ZERO))


def in_parallel(*body):
    return s.ParallelLoop(list(body), Local("begin"), Local("end"), s.Shares(ONE), None, [])


FAULTS = {
    "used outside the reach": [s.SerialLoop([LOAD], INDEX, ZERO, ONE), s.Store(RESULT, ZERO, VALUE)],
    "defined twice": [LOAD, LOAD],
    "read-only": [LOAD, s.Store(SOURCE, ZERO, VALUE)],
    "stores the wrong type": [s.Store(RESULT, ZERO, Literal(1, torch.int64))],
    "stored without a mask": [s.Store(RESULT, ZERO, Read(SOURCE, ZERO, ALL_LANES))],
    "not a variable": [LOAD, s.Assign(VALUE, VALUE)],
    "branches on a vector": [s.If(ALL_LANES, [])],
    "a parallel loop inside another": [in_parallel(in_parallel())],
}


def test_a_sound_kernel_passes():
    verify_kernel(s.Kernel("map", [SOURCE, RESULT], [in_parallel(LOAD, s.Store(RESULT, ZERO, VALUE))]))


@pytest.mark.parametrize("problem", FAULTS)
def test_a_fault_is_named(problem):
    with pytest.raises(InvalidLoops, match=problem):
        verify_kernel(s.Kernel("map", [SOURCE, RESULT], FAULTS[problem]))
