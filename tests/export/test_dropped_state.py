"""Python state that a program does not keep draws a warning, and a cache does not."""

import dataclasses
import itertools
import warnings

import pytest
import torch

import latebind

X = torch.tensor([1.0, 2.0, 3.0])


class Model(torch.nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.items, self.table, self.seen = step, [], {}, set()
        self.first, self.count, self.mode, self.last, self.length = True, 0, "a", None, 0
        self.weight = torch.nn.Parameter(torch.ones(3))

    def forward(self, x):
        result = self.step(self, x)
        return result if isinstance(result, torch.Tensor) else x * 2


def once(self, x):
    if not hasattr(self, "started"):
        self.started = True
        return x * 5


DROPPED = {
    "items": lambda m, x: m.items.append(1),
    "first": lambda m, x: setattr(m, "first", False),
    "count": lambda m, x: setattr(m, "count", m.count + 1),
    "mode": lambda m, x: setattr(m, "mode", "b"),
    "last": lambda m, x: setattr(m, "last", [x * 1]),
    "table": lambda m, x: m.table.update({7: m.table.get(7, 0) + 1}),
    "seen": lambda m, x: m.seen.add(len(m.seen)),
    "started": once,
}


@pytest.mark.parametrize("name", DROPPED)
def test_dropped_state_is_named(name):
    model = Model(DROPPED[name])
    before = repr(vars(model))
    with pytest.warns(UserWarning, match=f"^latebind.*changes `{name}`"):
        latebind.export(model, (X,))
    assert repr(vars(model)) == before


def test_an_iterator_that_each_call_advances():
    steps = itertools.count()
    with pytest.warns(UserWarning, match="^latebind.*changes"):
        latebind.export(lambda x: x * next(steps), (X,), check=False)


def lazy_table(self, x):
    if self.last is None or self.length < len(x):
        self.last, self.length = torch.arange(len(x)) * self.weight, len(x)
    return x + self.last


CACHES = {
    "by key": lambda m, x: x + m.table.setdefault((len(x), x.dtype), torch.arange(len(x))),
    "lazy table": lazy_table,
    "derived weight": lambda m, x: setattr(m, "last", m.weight * 2) or x * m.last,
    "same value": lambda m, x: setattr(m, "mode", "A".lower()),
    "noted once": lambda m, x: m.seen.add("warned"),
}


@pytest.mark.parametrize("step", CACHES.values(), ids=CACHES)
def test_a_cache_draws_no_warning(step):
    model = Model(step)
    with warnings.catch_warnings(action="error"):
        run = latebind.export(model, (X,)).module()
    torch.testing.assert_close([run(X), run(-X)], [model(X), model(-X)])


@dataclasses.dataclass
class Carry:
    total: torch.Tensor


torch.export.register_dataclass(Carry)


@pytest.mark.parametrize(
    ("cache", "change"),
    [
        ([X], lambda cache, x: cache.__setitem__(0, cache[0] + x)),
        ([], lambda cache, x: cache.append(x)),
        ({"n": 0}, lambda cache, x: cache.update(n=1)),
        (Carry(X), lambda cache, x: setattr(cache, "total", cache.total + x)),
    ],
)
def test_a_change_to_an_argument_is_reported(cache, change):
    before = repr(cache)
    with pytest.warns(UserWarning, match="^latebind.*its argument `cache`"):
        latebind.export(lambda x, cache: change(cache, x) or x * 2, (X, cache))
    assert repr(cache) == before
