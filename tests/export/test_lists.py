"""Python lists whose length depends on data."""

import pytest
import torch
from export.harness import check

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
