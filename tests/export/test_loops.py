"""Python loops whose number of steps depends on data."""

import itertools

import pytest
import torch
from export.harness import check, count_nodes
from export.outcomes import assert_followed, assert_refused
from torch.export import Dim

from latebind._tracer.operators import LOOP

VALUES = [[3.0, -1.0, 4.0, 1.5, -5.0], [], [2.0], [-2.0], [-1.0, -3.0], [9.0, 2.0, 6.0, 5.0, 3.5, 8.0, 0.5]]


def calls():
    return [(torch.tensor(values),) for values in VALUES]


def range_of_a_count(x):
    total = torch.zeros(3)
    for step in range((x > 0).sum()):
        total[step % 3] += x[step]
    return total


def range_with_steps(x):
    y = x.clone()
    for start in range(len(x) - 1, 0, -2):
        y[start - 1 : start + 1] *= start
    return y


def rows_of_a_selection(x):
    total = x.new_zeros(())
    for position, (a, b) in enumerate(zip(x[x > 0], reversed(x), strict=False)):
        total = total + position * a - b
    return total


def continue_and_break(x):
    total, seen = 0.0, 0
    for value in x.tolist():
        if value < 0:
            continue
        if value > 5 and seen > 0:
            break
        total += value
        seen += 1
    else:
        seen = -seen
    return x * total, seen


def return_from_a_loop(x):
    for index in range(x.shape[0]):
        if x[index] < 0:
            return x[:index]
    return x * 2


def shrinking_tensors(x):
    order, values, kept = x.argsort(descending=True), x.sort(descending=True).values, []
    while order.numel() > 0:
        kept.append(order[0])
        far = (values[1:] - values[0]).abs() > 1.2
        order, values = order[1:][far], values[1:][far]
    return torch.stack(kept) if kept else order


def growing_tensor(x):
    found = x[:0]
    while x.sum() > 1:
        found = torch.cat([found, x.max()[None]])
        x = x / 2
    return found, x


def while_true(x):
    steps = 0
    while True:
        y = x / 2
        steps += 1
        if not (y.abs() > 1).any():
            break
        x = y
    return y, steps


def converges_early(x):
    for step in range(1000):
        x = x * 0.5
        if x.abs().sum() < 1 + step:
            break
    return x, step


def counts_for_ever(x):
    for step in itertools.count(1):
        if x.sum() < step * step:
            return x + step


def breaks_out_of_a_python_list(x):
    for function in [torch.sin, torch.exp, torch.neg, torch.abs, torch.cos, torch.tanh, torch.sign]:
        x = function(x)
        if x.sum() > 3:
            break
    return x


def nested_loops(x):
    table = torch.zeros(len(x), len(x))
    for row in range(len(x)):
        for column in range(row):
            if x[column] > 0:
                table[row, column] = x[row] * x[column]
    return table


def state_that_starts_as_none(x):
    best = None
    for value in x:
        if best is None or value > best:
            best = value
    return x if best is None else x - best


def appends_pieces(x):
    pieces = [x[:1]]
    for limit in (0.0, 3.0, 7.0):
        above = x[x > limit]
        if len(above) == 0:
            continue
        pieces.append(above - limit)
    return torch.cat(pieces), len(pieces)


def comprehensions(x):
    squares = [value * value for value in x.tolist() if value > 0]
    return torch.tensor(squares), sum(piece.sum() for piece in x.split(2))


def structured_loop(x):
    def step(count, x):
        return count + 1, x / 2

    return torch.while_loop(lambda _, x: x.sum() > 1, step, (torch.tensor(0), x))


def tensor_counter(x):
    index, total = torch.tensor(0), torch.zeros(())
    while index < len(x):
        total += x[index]
        index += 2
    return total, index


@pytest.mark.parametrize(
    "function",
    [
        range_of_a_count,
        range_with_steps,
        rows_of_a_selection,
        continue_and_break,
        return_from_a_loop,
        shrinking_tensors,
        growing_tensor,
        while_true,
        counts_for_ever,
        breaks_out_of_a_python_list,
        nested_loops,
        state_that_starts_as_none,
        appends_pieces,
        comprehensions,
        structured_loop,
        tensor_counter,
    ],
)
def test_agrees_with_eager(function):
    check(function, calls(), ({0: Dim("length")},))


def test_a_long_range_that_breaks_is_not_unrolled():
    program = check(converges_early, calls())
    assert count_nodes(program, LOOP) == 1
    assert count_nodes(program) < 150


class BusyExperts(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = torch.nn.ModuleList(torch.nn.Linear(1, 1) for _ in range(3))
        self.scales = torch.nn.Parameter(torch.randn(3))

    def forward(self, x):
        choice, result = x.long() % 3, torch.zeros_like(x)
        for index in choice.unique():
            rows = choice == index
            result[rows] = self.experts[index](x[rows, None])[:, 0] * self.scales[index]
        return result


def test_modules_and_weights_indexed_by_data():
    check(BusyExperts(), calls())


def test_a_loop_over_a_named_iterator_may_stop_on_data():
    def model(x):
        steps = zip([1, 2, 3], [4, 5, 6], strict=True)
        for scale, shift in steps:
            if x.sum() > 20:
                break
            x = x * scale + shift
        return x

    check(model, [(torch.ones(n),) for n in (3, 0, 1, 30)])


def best_fit(x):
    best, least = None, float("inf")
    for width, height in ((2, 3), (8, 1)):
        if (waste := abs(width * height - len(x[x > 0]))) < least:
            best, least = (width, height), waste
    return best


def unpacks_what_might_be_none(x):
    width, height = best_fit(x)
    return x * width + height


def one_chunk(x):
    padded, notes = torch.cat([x, x.new_ones(1)]), []
    for start in range(0, len(padded), len(padded)):
        notes.append(None)
        padded = padded[start:] * len(notes)
    return padded


@pytest.mark.parametrize("function", [unpacks_what_might_be_none, one_chunk])
def test_loops_of_image_and_audio_preprocessing(function):
    check(function, calls())


def updates_what_two_steps_hand_on(x):
    a, b, c = x + 1, x + 2, x + 3
    for _ in range((x > 0).sum()):
        a, b = b, c
    c += 10
    return a


def updates_in_each_step_what_three_hand_on(x):
    a, b, c, d = x + 1, x + 2, x + 3, x + 4
    for _ in range((x > 0).sum()):
        a, b, c = b, c, d
        d += 10
    return a


def reads_what_an_earlier_step_updated(x):
    a, b, c, total = x + 1, x + 2, x + 3, x * 0
    for _ in range((x > 0).sum()):
        total = total + a
        a, b = b, c
        c += 10
    return total


def reads_what_the_last_step_may_have_updated(x):
    y, total = x + 1, x * 0
    for value in x:
        total, z = total + y, x * 2
        y = z if value > 1 else x * 3
        z += 10
    return total


@pytest.mark.parametrize(
    "function",
    [
        updates_what_two_steps_hand_on,
        updates_in_each_step_what_three_hand_on,
        reads_what_an_earlier_step_updated,
        reads_what_the_last_step_may_have_updated,
    ],
)
def test_an_update_that_reaches_a_variable_some_steps_later_is_refused(function):
    assert_refused(function, "in-place update")


def test_variables_that_hand_values_along_are_followed():
    def model(x):
        a, b, c, other = x + 1, x + 2, x + 3, x + 4
        for _ in range((x > 0).sum()):
            a, b = b, c
            other += a
        return a + other

    assert_followed(model)
