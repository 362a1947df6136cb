"""Exports a library's model as it is, and compares its lowered program with eager."""

import torch
from export.harness import Lowered, varying

import latebind
from support import assert_agrees


@torch.no_grad()
def check_exported(model, calls):
    """Fails on any fallback."""
    program = latebind.export(model, calls[0], dynamic_shapes=varying(calls))
    assert_agrees(Lowered(program), model, calls, rtol=1e-3, atol=1e-3)
