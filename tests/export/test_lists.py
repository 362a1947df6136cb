"""Python lists whose length depends on data."""

import pytest
import torch
from export.harness import check
from export.outcomes import assert_followed, assert_refused

VALUES = [[3.0, -1.0, 4.0, 1.5, -5.0], [], [2.0], [-2.0], [9.0, 2.0, 6.0, 5.0, 3.5, 8.0, 0.5]]


def extends_by_numbers(x):
    ends = [0]
    for scale in x.tolist():
        ends.extend((x[x > scale].long().cumsum(0) + ends[-1]).tolist())
    return torch.tensor(ends)


def adds_lists_of_numbers(x):
    first = [0.5, 2]
    values = first + x[x > 1].tolist()
    values += x[x < 3].tolist()
    return torch.tensor(values)


def extends_by_tensors(x):
    rows = [x.sum()]
    rows.extend(x[x > 1].unbind())
    return torch.stack(rows)


def cuts_at_boundaries(x):
    cuts = [0, *((x > 2).nonzero()[:, 0] + 1).tolist(), len(x)]
    return torch.stack([x[start:end].sum() for start, end in zip(cuts[:-1], cuts[1:], strict=True)])  # noqa: RUF007


def as_an_index(x):
    rows = (x > 0).nonzero()[:, 0].tolist()
    x[rows] += 1
    return x[rows[::-1]], x[None][:, rows]


def searches(x):
    numbers = sorted(map(abs, x.long().tolist()), reverse=True)
    first = next((n for n in numbers if n < 4), -1)
    place = numbers.index(2) if 2 in numbers else -1
    return torch.tensor([first, place, numbers.count(2), sum(filter(lambda n: n > 2, numbers))])


def as_a_stack(x):
    totals = [x.sum()]
    for value in x:
        if value > 2:
            totals.append(value)
        else:
            totals[-1] = totals[-1] + value
    last = totals.pop()
    return torch.hstack([*totals, last * 2])


def repeats(x):
    rows, rest = divmod(int((x > 0).sum()), 2)
    return torch.tensor([1.0] * rows + [0.0] * rest), torch.vstack([x] * (rows + 1))


def uneven_chunks(x):
    return torch.stack([part.sum() for part in x[x > 0].chunk(3)])


@pytest.mark.parametrize(
    "function",
    [
        extends_by_numbers,
        adds_lists_of_numbers,
        extends_by_tensors,
        cuts_at_boundaries,
        as_an_index,
        searches,
        as_a_stack,
        repeats,
        uneven_chunks,
    ],
)
def test_it_gives_eagers_results(function):
    check(function, [(torch.tensor(values),) for values in VALUES])


def updates_each_item(x):
    items = [value * 2 for value in x]
    for item in items:
        item.add_(1)
    return torch.stack([*items, x.sum()])


def updates_a_stack(x):
    items = [x.sum(), *x]
    torch.stack(items).add_(1)
    return torch.stack(items)


@pytest.mark.parametrize(
    "function",
    [
        updates_each_item,
        updates_a_stack,
        lambda x: torch.tensor([*x.long().tolist(), 0.5]),
        lambda x: torch.tensor([*(x > 0).tolist(), 2]),
        lambda x: torch.tensor([*x.half().tolist(), 1e5 + 0.5]),
        lambda x: torch.tensor([*x.to(torch.int8).tolist(), 300]),
        lambda x: torch.arange(9.0)[[0, *x.abs().byte().tolist()]],
        lambda x: sum([x.sum().abs().byte(), *(x.abs() * 60).byte()]),
    ],
)
def test_items_are_pythons(function):
    assert_followed(function)


def updates_an_early_item(x):
    items = [value * 2 for value in x]
    items.append(x.sum())
    items[0].add_(100)
    return torch.stack(items)


def updates_what_it_appended(x):
    total, items = x.sum(), []
    for value in x:
        total += value
        items.append(total)
    return torch.stack(items)


def updates_a_row_through_the_list(x):
    y = x * 2
    rows = list(y)
    rows[0].zero_()
    return y


def updates_a_repeated_item(x):
    items = [x.sum()] * len(x)
    items[0].add_(1)
    return torch.stack(items)


@pytest.mark.parametrize(
    "function",
    [
        updates_an_early_item,
        updates_what_it_appended,
        updates_a_row_through_the_list,
        updates_a_repeated_item,
    ],
)
def test_an_update_that_would_miss_a_copy_is_refused(function):
    assert_refused(function, "in-place update")


def adds_to_a_list_with_two_names(x):
    first = second = [1.0]
    first += x[x > 0].tolist()
    return torch.tensor(second)


def adds_to_a_list_that_a_dict_holds(x):
    values = [1.0]
    table = {"values": values}
    values += x[x > 0].tolist()
    return torch.tensor(table["values"])


@pytest.mark.parametrize("function", [adds_to_a_list_with_two_names, adds_to_a_list_that_a_dict_holds])
def test_an_addition_that_another_name_would_miss_is_refused(function):
    assert_refused(function, "has other names")


def adds_to_its_only_name(x):
    values = [1.0]
    values += x[x > 0].tolist()
    return torch.tensor(values)


def compares_with_a_plain_list(x):
    signs = (x > 0).tolist()
    return x + (signs[-2:] == [True, True]) + 2 * (signs != [True]) + 4 * (signs == [])


@pytest.mark.parametrize("function", [adds_to_its_only_name, compares_with_a_plain_list])
def test_operators_with_a_plain_list(function):
    assert_followed(function)
