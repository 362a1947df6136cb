"""Feeds one operator a matrix whose rows, then columns, a mask selects."""

import torch
from capture.harness import Compiled
from torch.utils._pytree import tree_leaves

KEPT = (4, 0, 1, 2, 7)


def outcome(function, x, keep, gradient):
    """The results and their gradient, or the exception."""
    x = x.clone().requires_grad_(gradient)
    try:
        results = tree_leaves(function(x, keep))
        losses = [result.abs().sin().sum() for result in results if result.requires_grad]
        return [*results, *(torch.autograd.grad(sum(losses), x) if losses else ())]
    except (RuntimeError, ValueError, IndexError) as error:
        return error


def check_operator(operator, dim, gradient=False):
    """One graph gives eager's result, or raises where eager does, whatever the mask keeps."""

    def masked(x, keep):
        return operator(x[keep] if dim == 0 else x[:, keep])

    compiled = Compiled(masked, dynamic=False)
    generator = torch.Generator().manual_seed(0)
    for kept in KEPT:
        x = torch.randn((7, 6) if dim == 0 else (6, 7), generator=generator)
        keep = torch.randperm(7, generator=generator) < kept
        expected, actual = (outcome(f, x, keep, gradient) for f in (masked, compiled.call))
        if isinstance(actual, Exception) and not (compiled.graphs and isinstance(expected, Exception)):
            actual.add_note(f"with {kept} kept")
            raise actual
        if isinstance(expected, Exception):
            assert isinstance(actual, Exception), f"with {kept} kept, eager raises {expected!r}"
        else:
            torch.testing.assert_close(
                actual, expected, rtol=1e-4, atol=1e-4, equal_nan=True, msg=lambda m, n=kept: f"{n} kept: {m}"
            )
    assert len(compiled.graphs) <= 1 + gradient
