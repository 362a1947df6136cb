"""Paths that leave an object in different shapes rejoin where nothing can read that object any more."""

import contextlib
import types

import pytest
import torch
from export.harness import check, count_nodes
from export.outcomes import VALUES, assert_refused
from torch.export import Dim

import latebind
from latebind._tracer.operators import BRANCH, LOOP

CALLS = [(torch.tensor(values),) for values in VALUES]


class Cache:
    """As a library's: it has no tensor until its first use."""

    def __init__(self):
        self.is_set_up = False

    def extend(self, keys):
        if not self.is_set_up:
            self.keys, self.is_set_up = torch.tensor([]), True
        self.keys = torch.cat([self.keys, keys[None]], dim=-2)
        return self.keys


def weighted(x, mask=None, shift=0):
    return x + shift if mask is None else x * mask


def drops_a_mask(x):
    options = {"mask": x > 0}
    if options["mask"].all():
        options["mask"] = None
    return weighted(x, **options)


def adds_an_entry(x):
    options = {}
    if x.sum() > 0:
        options["shift"] = 3
    elif x.sum() < 0:
        options["mask"] = x < -1
    return weighted(x, **options)


def grows_a_shared_list(x):
    pieces = alias = [x]
    if x.sum() > 0:
        pieces.append(x)
    return torch.cat(alias)


def returns_early(x):
    options = types.SimpleNamespace(mask=None)
    if x.sum() > 0:
        options.mask = x > 1
    if len(x) == 1:
        return -x
    return weighted(x, options.mask)


def inside_other_blocks(x):
    options, y = {}, x
    with torch.no_grad():
        try:
            if len(x) > 1:
                if x.sum() > 0:
                    options["shift"] = 3
                y = y * 2
            y = weighted(y, **options)
        finally:
            y = y + 1
    return y


def in_a_helper(x):
    return drops_a_mask(x) + drops_a_mask(-x)


def in_a_nested_function(x):
    def inner(y):
        options = {}
        if y.sum() > 0:
            options["shift"] = 3
        return weighted(y, **options)

    return inner(x) if len(x) > 1 else -x


def fills_a_cache(x):
    cache, total = Cache(), torch.zeros(2)
    for value in x:
        total = total + cache.extend(total + value).sum(0)
        if total[0] > 20:
            break
    else:
        total = -total
    return total


def fills_a_cache_while(x):
    cache, total, tests = Cache(), x.sum().repeat(2), []
    with torch.no_grad():
        while tests.append(1) or total[0] > 0:
            total = total - cache.extend(total).shape[0]
    return total, len(tests)


@pytest.mark.parametrize(
    "function",
    [
        *(drops_a_mask, adds_an_entry, grows_a_shared_list, returns_early),
        *(inside_other_blocks, in_a_helper, in_a_nested_function),
    ],
)
def test_a_branch_leaves_an_object_in_two_shapes(function):
    check(function, CALLS, ({0: Dim("n")},))


@pytest.mark.parametrize("function", [fills_a_cache, fills_a_cache_while])
def test_the_first_step_of_a_loop_sets_an_object_up(function):
    assert count_nodes(check(function, CALLS, ({0: Dim("n")},)), LOOP) == 1


def test_a_loop_that_sets_an_object_up_follows_such_a_branch():
    def both(x):
        options, cache = {}, Cache()
        if x.sum() > 0:
            options["shift"] = 3
        for value in x[x > 0]:
            x = weighted(x, **options) + cache.extend(value[None]).sum()
        return x

    check(both, CALLS, ({0: Dim("n")},))


def test_a_loop_that_is_sure_to_start_needs_no_branch():
    def total_of(x):
        cache = Cache()
        for row in x:
            cache.extend(row)
        return cache.keys.cumsum(0)

    program = check(total_of, [(torch.randn(n, 2),) for n in (4, 1, 2)], ({0: Dim("n", min=1)},))
    assert count_nodes(program, BRANCH) == 0


def test_a_size_that_is_never_zero_stays_so_in_a_loop():
    def grow(tokens):
        while tokens.sum() < 20:
            tokens = torch.cat([tokens, tokens[-1:].squeeze()[None] + 1])
        return tokens

    check(grow, [(torch.ones(n),) for n in (3, 1, 30)], ({0: Dim("n", min=1)},))


def test_a_size_that_a_later_step_makes_zero_may_be_zero():
    def shrink(x):
        lasts = torch.zeros(())
        for _ in range(int(x.sum())):
            x = x[1:]
            lasts = lasts + x[-1:].sum() + len(x[-1:])
        return lasts

    check(shrink, [(torch.full((3,), value),) for value in (1.0, 0.0, 0.4, 3.0)])


KEPT = {}


def change(options, x):
    if x.sum() > 0:
        options["shift"] = 3


def is_the_callers(x):
    options = {}
    change(options, x)
    return weighted(x, **options)


def made(x):
    options = {}
    if x.sum() > 0:
        options["shift"] = 3
    return options


def is_returned(x):
    return weighted(x, **made(x))


def store(x):
    KEPT["options"] = options = {}
    if x.sum() > 0:
        options["shift"] = 3


def is_in_a_global(x):
    store(x)
    return weighted(x, **KEPT["options"])


def take(held, x):
    options = held.pop()
    if x.sum() > 0:
        options["shift"] = 3


def was_taken_from_an_argument(x):
    options = {}
    take([options], x)
    return weighted(x, **options)


def tagged(x):
    y = x + 1
    y.options = options = {}
    if x.sum() > 0:
        options["shift"] = 3
    return y


def hangs_on_a_tensor(x):
    return weighted(x, **tagged(x).options)


def is_read_after_the_block(x):
    options = {}
    with contextlib.nullcontext():
        if x.sum() > 0:
            options["shift"] = 3
    return weighted(x, **options)


def is_in_a_closure(x):
    options = {}

    def read():
        return weighted(x, **options)

    with contextlib.nullcontext():
        if x.sum() > 0:
            options["shift"] = 3
    return read()


def is_read_by_the_next_step(x):
    options = {}
    for _ in range(2):
        x = weighted(x, **options)
        if x.sum() > 0:
            options["shift"] = 3
    return x


@pytest.mark.parametrize(
    "function",
    [
        *(is_the_callers, is_returned, is_in_a_global, was_taken_from_an_argument, hangs_on_a_tensor),
        *(is_read_after_the_block, is_in_a_closure, is_read_by_the_next_step),
    ],
)
def test_an_object_that_can_still_be_read_is_refused(function):
    assert_refused(function, "`options`, whose entries depend on data")


def test_a_refusal_spells_the_way_to_the_object():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.ModuleDict({"first": torch.nn.Identity()})
            self.layers.first.notes = [{"last": None}]

        def forward(self, x):
            if x.sum() > 0:
                self.layers.first.notes[0]["last"] = x
            return x

    with pytest.raises(latebind.CaptureError) as refusal:
        latebind.export(Model(), (torch.ones(2),))
    assert "`self.layers.first.notes[0]['last']`, which is a 1-d float32 tensor or None" in str(refusal.value)
