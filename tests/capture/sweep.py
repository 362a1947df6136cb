"""Feeds one operator a matrix whose rows, then columns, a mask selects."""

import pytest
import torch
from capture.harness import Compiled, gradients
from torch.utils._pytree import tree_leaves

from support import is_same_error

KEPT = (4, 0, 1, 2, 7)
REJECTIONS = (RuntimeError, ValueError, IndexError)


def check_operator(operator, dim, gradient=False, instead=None):
    """One graph gives eager's result, or raises eager's type of error, whatever the mask keeps.

    `instead` is an error that may stand for eager's.
    """

    def masked(x, keep):
        return operator(x[keep] if dim == 0 else x[:, keep])

    compiled = Compiled(masked, dynamic=False)
    generator = torch.Generator().manual_seed(0)
    compared = 0
    for kept in KEPT:
        x = torch.randn((7, 6) if dim == 0 else (6, 7), generator=generator).requires_grad_(gradient)
        keep = torch.randperm(7, generator=generator) < kept
        try:
            compared += check_call(compiled, x, keep, instead)
        except BaseException as error:
            error.add_note(f"with {kept} kept")
            raise
    assert compared, "no call succeeds, so nothing was compared"
    assert len(compiled.graphs) <= 1 + gradient


def check_call(compiled, x, keep, instead):
    """Whether the call gave results."""
    try:
        expected = tree_leaves(compiled.eager(x, keep))
    except REJECTIONS as error:
        with pytest.raises(Exception) as raised:
            compiled.call(x, keep)
        if not (is_same_error(raised.value, error) or type(raised.value) is instead):
            raise raised.value from error
        return False
    actual = tree_leaves(compiled.call(x, keep))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4, equal_nan=True)
    if x.requires_grad:
        try:
            expected = gradients(expected, [x])
        except RuntimeError:  # some of eager's gradients fail on empty tensors
            assert not keep.any()
            return True
        torch.testing.assert_close(gradients(actual, [x]), expected, rtol=1e-4, atol=1e-4, equal_nan=True)
    return True
