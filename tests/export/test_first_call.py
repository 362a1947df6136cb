"""What a model works out in its first call, and keeps, comes from the example."""

import pytest
import torch
from export.harness import check
from torch.export import Dim

import latebind

CALLS = [(torch.randn(n),) for n in (4, 9, 0, 1)]


class KeepsItsScale(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scales = None
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        if self.scales is None:
            self.scales = [8 / len(x)]
        self.calls += 1
        return x.add_(1) * self.scales[0] + self.calls


def test_the_example_is_the_first_call_and_leaves_no_sign():
    model, example = KeepsItsScale(), CALLS[0][0].clone()
    check(model, CALLS)
    assert (model.scales, model.calls.item()) == (None, 0)
    assert torch.equal(CALLS[0][0], example)


class RemembersTheLastLength(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.last = None

    def forward(self, x):
        last, self.last = self.last, x.shape[0]
        return x + (last or 0)


def test_an_attribute_that_every_call_changes_is_not_taken_from_the_example():
    with pytest.warns(UserWarning, match="changes `last`"):
        program = latebind.export(RemembersTheLastLength(), CALLS[0], dynamic_shapes=({0: Dim("n")},))
    assert torch.equal(program.module()(*CALLS[1]), *CALLS[1])


class AddsItsHookOnce(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Identity()

    def forward(self, x):
        if not hasattr(self, "has_hook"):
            self.has_hook = (
                self.layer.register_forward_hook(lambda module, args, result: result * 2) is not None
            )
        x = self.layer(x)
        return x if x.sum() > 0 else -x  # so that it is traced twice


def test_a_hook_that_the_first_call_adds_runs_once_and_is_not_left_behind():
    model = AddsItsHookOnce()
    check(model, CALLS)
    assert model(torch.ones(1)).item() == 2
