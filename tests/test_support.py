"""The comparison with eager fails when it should."""

import warnings

import pytest
import torch

from latebind import CompileError
from latebind.lowering import passes
from latebind.lowering.tensor_ir import ir
from latebind.lowering.tensor_ir.verifier import InvalidProgram
from support import Interpreted, assert_agrees

GOOD, BAD = (torch.ones(3),), (torch.ones(0),)


def raising_for_bad(error):
    def largest(x):
        if not len(x):
            raise error
        return x.max()

    return largest


def test_eagers_results_and_errors_agree():
    assert_agrees(raising_for_bad(RuntimeError("empty")), torch.max, [GOOD, BAD])


@pytest.mark.parametrize("calls", [[], [BAD]])
def test_some_call_must_succeed(calls):
    with pytest.raises(AssertionError, match="no call succeeds"):
        assert_agrees(torch.max, torch.max, calls)


@pytest.mark.parametrize("error", [IndexError("empty"), CompileError("RuntimeError: empty")])
def test_another_error_is_not_eagers(error):
    with pytest.raises(AssertionError, match="eager raises RuntimeError"):
        assert_agrees(raising_for_bad(error), torch.max, [GOOD, BAD])


def test_a_result_is_not_eagers_error():
    with pytest.raises(AssertionError, match="does not"):
        assert_agrees(torch.mean, torch.max, [GOOD, BAD])


def test_falling_back_to_eager_is_an_error():
    with pytest.raises(UserWarning):
        warnings.warn("latebind failed on this frame,\nso it runs in eager.", stacklevel=1)


def test_the_pass_that_breaks_a_program_is_named():
    def drop_first(program):
        program.body.ops.remove(next(op for op in program.body.ops if isinstance(op, ir.Map)))

    compiled = Interpreted(lambda x: x.sin())
    compiled(*GOOD)
    with pytest.raises(InvalidProgram, match="after the pass drop_first"):
        passes.Pass(drop_first).run(compiled.programs[0], lambda name, program: None)
