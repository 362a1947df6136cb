"""An iterator whose length depends on data is used up, as Python's is."""

import itertools

import pytest
import torch
from export.outcomes import assert_followed, assert_refused


def resumes_after_break(x):
    rows, total = enumerate(x[x > 0]), torch.zeros(())
    for _, value in rows:
        if value > 1:
            break
    for n, value in rows:
        total = total + value * n
    return total


def summed_twice(x):
    pairs, doubled, kept = zip(x, x, strict=True), (2 * v for v in x.tolist()), filter(None, x.tolist())
    totals = [sum(a.item() * b.item() for a, b in pairs), sum(doubled), sum(kept)]
    return torch.tensor([0.0, *totals, sum(a.item() for a, _ in pairs), sum(doubled), sum(kept)])


def skips_the_first(x):
    values = iter(x.tolist())
    first = next(values, 0.0)
    return torch.tensor([first, *values, next(values, -1.0)])


def advances_on_one_path(x):
    values = reversed(x.tolist())
    if x.sum() > 2:
        next(values)
    return torch.tensor(sum(values, 0.0))


def reads_its_variables_late(x):
    scale = 1
    scaled = (value * scale for value in x.tolist())
    scale = 3
    return torch.tensor(sum(scaled, 0.0))


def counts_on(x):
    numbers = itertools.count()
    for n in numbers:
        if n >= x.sum():
            break
    return x + next(numbers)


def steps_from_data(x):
    step = int(x.sum())
    return torch.tensor([sum(range(7, -7, step)), sum(range(-7, 7, step)), len(range(step, 0, -2))])


@pytest.mark.parametrize(
    "function",
    [
        resumes_after_break,
        summed_twice,
        skips_the_first,
        advances_on_one_path,
        reads_its_variables_late,
        counts_on,
        steps_from_data,
    ],
)
def test_it_gives_eagers_results(function):
    assert_followed(function)


def fixed_iterator_after_a_break(x):
    limits = iter([1, 5, 7])
    for limit in limits:
        if x.sum() < limit:
            break
    return x + next(limits, 0)


def take_one(x, scales):
    return x * next(scales) if x.sum() > 0 else x


def advanced_by_a_helper(x):
    scales = iter([2, 3])
    return take_one(x, scales) + next(scales)


def zipped_with_itself(x):
    values = iter(x.tolist())
    return torch.tensor([a * b for a, b in zip(values, values, strict=False)])


def advanced_inside_its_loop(x):
    values = iter(x.tolist())
    return torch.tensor([value * next(values, 1.0) for value in values])


@pytest.mark.parametrize(
    "function",
    [fixed_iterator_after_a_break, advanced_by_a_helper, zipped_with_itself, advanced_inside_its_loop],
)
def test_an_unknown_position_is_refused(function):
    assert_refused(function, "how far it has advanced")
