"""The size algebra and position arithmetic never prove or simplify anything false."""

import itertools
import math

import torch
from hypothesis import given
from hypothesis import strategies as st

from latebind.lowering.tensor_ir import bounds, ir, positions, sizes
from latebind.lowering.tensor_ir.evaluator import Evaluator
from latebind.lowering.tensor_ir.expr import indices_of, vars_of
from latebind.lowering.tensor_ir.intervals import Interval

n = sizes.Symbol.create("n")
kept = sizes.Symbol.create("kept", upper=n)
signed = sizes.Symbol.create("signed", lower=None)
SETTINGS = [
    {n: total, kept: count, signed: other}
    for total, other in itertools.product((0, 1, 2, 7), (-5, 0, 3))
    for count in {0, total // 2, total}
]
OPERATIONS = [
    (lambda a, b: sizes.size(a + b), lambda a, b: a + b),
    (lambda a, b: sizes.size(a - b), lambda a, b: a - b),
    (lambda a, b: sizes.size(a * b), lambda a, b: a * b),
    (sizes.minimum, min),
    (sizes.maximum, max),
    (lambda a, _: sizes.floor_div(a, 3), lambda a, _: a // 3),
    (lambda a, _: sizes.floor_div(a, n + 1), None),
    (lambda a, _: sizes.mod(a, 2), lambda a, _: a % 2),
]


def combined(operation, first, second):
    ours, python = operation
    pairs = zip(first[1], second[1], SETTINGS, strict=True)
    return ours(first[0], second[0]), [python(a, b) if python else a // (at[n] + 1) for a, b, at in pairs]


leaves = st.sampled_from([n, kept, signed, *map(sizes.size, (-2, 0, 1, 4))]).map(
    lambda leaf: (leaf, [sizes.evaluate(leaf, at) for at in SETTINGS])
)
formulas = st.recursive(
    leaves, lambda parts: st.builds(combined, st.sampled_from(OPERATIONS), parts, parts), max_leaves=6
)


@given(formulas)
def test_simplified_sizes_keep_their_values(formula):
    size, expected = formula
    assert [sizes.evaluate(size, at) for at in SETTINGS] == expected
    assert not sizes.is_nonnegative(size) or min(expected) >= 0


@given(st.integers(-7, 7), st.integers(1, 5), st.integers(-7, 7), st.integers(2, 5))
def test_two_strides_give_the_size_that_their_product_does(before, first, between, second):
    twice = sizes.floor_div(sizes.floor_div(signed + before, first) + between, second)
    assert len(twice.atoms(sizes.FloorDiv)) == 1
    for value in range(-12, 13):
        assert sizes.evaluate(twice, {signed: value}) == ((value + before) // first + between) // second


def test_a_count_is_bounded_by_its_source():
    assert sizes.at_most(3 * kept, 3 * n + 1)
    assert sizes.minimum(kept, n) == kept
    assert not sizes.at_most(n, kept)
    assert not sizes.is_nonnegative(signed)


@given(st.lists(st.sampled_from([1, 2, 3, 4, 6]), min_size=1, max_size=4), st.randoms(use_true_random=False))
def test_reshaping_reaches_the_elements_that_eager_does(shape, chance):
    other = [math.prod(shape[:2]), *shape[2:]]
    chance.shuffle(other)
    old, new = ([*map(sizes.size, dims)] for dims in (other, shape))
    indices = positions.unravel(positions.ravel(indices_of(new), new), old)
    grid = Evaluator({}, {}).over(vars_of(new))
    expected = torch.unravel_index(torch.arange(math.prod(shape)), other)
    for index, wanted in zip(indices, expected, strict=True):
        assert grid.everywhere(index).flatten().tolist() == wanted.tolist()


def test_strides_undo_a_reshape():
    shape = [n, kept + 1, sizes.size(5)]
    (flat,) = indices_of([sizes.product(shape)])
    assert positions.ravel(positions.unravel(flat, shape), shape) is flat


def test_an_indicator_of_emptiness_is_dropped_beside_its_size():
    indicator = sizes.minimum(1, n)
    assert sizes.product([indicator, n, indicator, 3]) == 3 * n
    assert sizes.size(indicator * indicator) == indicator
    assert sizes.product([sizes.minimum(1, signed), signed]) != signed


@given(formulas)
def test_a_bound_without_some_symbols_holds(formula):
    size, values = formula
    for unknown in ({kept}, {kept, signed}):
        if (bound := bounds.upper_bound(size, unknown)) is not None:
            assert bound.free_symbols.isdisjoint(unknown)
            assert all(value <= sizes.evaluate(bound, at) for value, at in zip(values, SETTINGS, strict=True))


@given(formulas)
def test_a_bound_in_numbers_holds(formula):
    size, values = formula
    inputs = {n: Interval(sizes.ZERO, sizes.size(7)), signed: Interval(sizes.size(-5), sizes.size(3))}
    low, high = bounds.ProgramBounds(ir.Program(ir.Block()), inputs).of_size(size)
    assert low <= min(values) and max(values) <= high


def test_a_count_is_replaced_by_its_bound():
    assert bounds.upper_bound(sizes.ceil_div(3 * kept, 2), {kept}) == sizes.ceil_div(3 * n, 2)
    assert bounds.upper_bound(n - kept, {kept}) == n
    assert bounds.upper_bound(sizes.minimum(signed, n), {signed}) == n
    assert bounds.upper_bound(signed, {signed}) is None
    assert bounds.has_linear_bound(kept * n, {kept})
    assert not bounds.has_linear_bound(kept * kept, {kept})
