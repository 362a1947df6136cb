"""Feeds one operator a matrix whose rows, then columns, a mask selects."""

import pytest
import torch
from capture.harness import Compiled, gradients
from torch.utils._pytree import tree_leaves

KEPT = (4, 0, 1, 2, 7)
REJECTIONS = (RuntimeError, ValueError, IndexError)


def check_operator(operator, dim, gradient=False):
    """One graph gives eager's result, or raises where eager does, whatever the mask keeps."""

    def masked(x, keep):
        return operator(x[keep] if dim == 0 else x[:, keep])

    compiled = Compiled(masked, dynamic=False)
    generator = torch.Generator().manual_seed(0)
    for kept in KEPT:
        x = torch.randn((7, 6) if dim == 0 else (6, 7), generator=generator).requires_grad_(gradient)
        keep = torch.randperm(7, generator=generator) < kept
        try:
            check_call(compiled, x, keep)
        except BaseException as error:
            error.add_note(f"with {kept} kept")
            raise
    assert len(compiled.graphs) <= 1 + gradient


def check_call(compiled, x, keep):
    try:
        expected = tree_leaves(compiled.eager(x, keep))
    except REJECTIONS:
        with pytest.raises(REJECTIONS) as raised:
            compiled.call(x, keep)
        if not compiled.graphs:  # it was refused, which says nothing about this data
            raise raised.value from None
        return
    actual = tree_leaves(compiled.call(x, keep))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4, equal_nan=True)
    if x.requires_grad:
        try:
            expected = gradients(expected, [x])
        except RuntimeError:  # some of eager's gradients fail on empty tensors
            assert not keep.any()
            return
        torch.testing.assert_close(gradients(actual, [x]), expected, rtol=1e-4, atol=1e-4, equal_nan=True)
