"""A decision that the program has already made is not made again, unless its answer may have changed."""

import pytest
import torch
from export.outcomes import assert_followed

from latebind._torch_private.fake_tensors import FakeEnv, formula


def asks_again_in_other_words(x):
    count, limit = (x > 0).sum(), (x < 2).sum()
    if count < limit:
        return "unreachable" if count >= limit or not limit > count else x * 2
    return x


def knows_the_test_of_its_loop(x):
    seek, end, total = torch.zeros(1, dtype=torch.int64), (x > 0).sum()[None], x.sum()
    while (seek < end).any():
        total = None if seek[0] >= end[0] else total * 2
        seek = seek + 1
    return total


def always_takes_a_step(x):
    seek, end, rows = torch.tensor([0]), torch.tensor([3]), []
    while (seek < end).any():
        rows.append(x.sum() * seek)
        seek = seek + 1 + (x.sum() > 0)
    return torch.cat(rows) if len(rows) > 0 else None


def keeps_a_list_that_is_not_empty(x):
    values = x[x > 0].tolist()
    if not values:
        return x
    if x.sum() > 5:
        values.append(1.0)
    else:
        values[-1] += 1
    return torch.tensor(values) if len(values) >= 1 else None


def updates_between_the_tests(x):
    count, limit = (x > 0).sum(), (x < 2).sum()
    if count < limit:
        count[None].add_(2)
        if count < limit:
            return x * 2
        return x * 3
    return x


def compares_a_nan(x):
    first, second = x.sum().sqrt(), x.prod()
    if first < second:
        return x
    return x * 2 if first >= second else x * 3


@pytest.mark.parametrize(
    "function",
    [
        asks_again_in_other_words,
        knows_the_test_of_its_loop,
        always_takes_a_step,
        keeps_a_list_that_is_not_empty,
        updates_between_the_tests,
        compares_a_nan,
    ],
)
def test_results_are_eagers(function):
    assert_followed(function)


def test_a_fact_about_a_size_that_has_since_been_identified_with_another():
    env = FakeEnv()
    older, newer = formula(env.size()), formula(env.size())
    env.identify(newer, older)
    assert env.decide(newer > 5, [newer > 2]) is None
