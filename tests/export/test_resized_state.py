"""State whose sizes differ between calls."""

import pytest
import torch
from export.harness import Lowered, check, reloaded
from torch.export import Dim

import latebind
from support import assert_agrees

SIZES = (5, 0, 1, 9, 2, 0, 14)


class Leftover(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("pending", torch.zeros(0))

    def forward(self, x):
        samples = torch.cat([self.pending, x[x > 0]])
        whole = len(samples) // 3 * 3
        self.pending = samples[whole:]
        return samples[:whole].view(-1, 3).sum(1), self.pending


class Conversation(torch.nn.Module):
    """Its two caches are in a list, have sizes that must agree, and lose their oldest rows."""

    def __init__(self):
        super().__init__()
        self.cache = [torch.ones(2, 1, 3), torch.ones(2, 1, 3)]

    def forward(self, x):
        new = x[None, :, None].expand(2, -1, 3)
        keys, values = (
            torch.cat([old, new * scale], 1) for old, scale in zip(self.cache, (1, 2), strict=True)
        )
        self.cache[:] = keys[:, -12:], values[:, -12:]
        return (keys.softmax(1) * values).sum(1)


class Queue(torch.nn.Module):
    """Changes its state in place, in a loop, and on one path only."""

    def __init__(self):
        super().__init__()
        self.items, self.taken = torch.arange(4.0), torch.zeros(())

    def forward(self, x):
        self.items *= 0.5
        if x.sum() > 0:
            self.items = torch.cat([self.items, x])
        while len(self.items) and self.items[0] < 0.5:
            self.items, self.taken = self.items[1:], self.taken + 1
        return self.items.sum(), self.taken


class GrowsBothWays(torch.nn.Module):
    """The second dimension is seen to vary only once the first does."""

    def __init__(self):
        super().__init__()
        self.table = torch.ones(2, 2)

    def forward(self, x):
        self.table = torch.cat([self.table.T, x.sum().expand(1, len(self.table))])
        return self.table


@pytest.mark.parametrize("model", [Leftover, Conversation, Queue, GrowsBothWays])
def test_it_is_kept_between_calls(model):
    check(model(), [(torch.randn(n),) for n in SIZES], ({0: Dim("n")},))


def test_export_leaves_the_model_and_a_saved_program_runs():
    model, calls = Leftover(), [(torch.randn(n),) for n in SIZES]
    run = reloaded(latebind.export(model, calls[0], dynamic_shapes=({0: Dim("n")},))).module()
    assert model.pending.shape == (0,)
    assert_agrees(run, model, calls)


def test_what_a_call_needs_of_its_size_is_checked():
    class Pairs(Leftover):
        def forward(self, x):
            total, self.pending = self.pending + x[:0], x[x > 0]
            return total

    run = Lowered(latebind.export(Pairs(), (torch.ones(2),)))
    assert_agrees(run, Pairs(), [(torch.tensor(x),) for x in ([-1.0, 1], [-1.0, -1], [1.0, 1], [1.0, 1])])


@pytest.mark.parametrize("change", [lambda x: x[None], lambda x: x.double(), lambda x: None])
def test_another_rank_or_dtype_is_refused(change):
    class Model(Leftover):
        def forward(self, x):
            self.pending = change(torch.cat([self.pending, x]))
            return x

    with pytest.raises(latebind.CaptureError, match="replaces `pending` by a value of another rank or dtype"):
        latebind.export(Model(), (torch.ones(2),))
