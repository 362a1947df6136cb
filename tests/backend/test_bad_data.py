"""Data that eager rejects raises, from parallel loops too, and data in dropped rows is never used."""

import pytest
import torch

from support import assert_agrees

ROWS = 200_000


def compiled(function):
    return torch.compile(function, backend="latebind", fullgraph=True, dynamic=True)


def changed(tensor, position, value):
    copy = tensor.clone()
    copy[position] = value
    return copy


def even(count):
    return torch.arange(count) % 2 == 0


def test_a_bad_index_names_itself_and_the_line():
    def lookup(table, index, keep):
        return table[index[keep]] * 2

    fast, table, index = compiled(lookup), torch.randn(50, 3), torch.randint(-50, 50, (ROWS,))
    for bad in (50, -51, 2**40):
        with pytest.raises(IndexError, match=rf"(?s)index {bad} .* size 50.*test_bad_data.py.*table\[index"):
            fast(table, changed(index, -2, bad), even(ROWS))
        assert_agrees(fast, lookup, [(table, changed(index, -1, bad), even(ROWS))])


def test_a_bad_index_raises_even_if_its_row_is_dropped_afterwards():
    def lookup(table, index, keep):
        return table[index][keep].sum(0), table[index + 1][:2]

    table, index = torch.randn(50, 3), torch.randint(49, (9,))
    calls = [
        (table, index, even(9)),
        (table, changed(index, 1, 99), even(9)),
        (table, changed(index, 5, 49), even(9)),
    ]
    assert_agrees(compiled(lookup), lookup, calls)


@pytest.mark.parametrize("table", [lambda x: x[:1], torch.zeros_like, lambda x: (x[0] + 1).expand(9, 3)])
def test_a_bad_index_raises_even_if_every_row_is_the_same(table):
    def lookup(x, index):
        return table(x)[index]

    calls = [(torch.randn(9, 3), torch.tensor([0, last, 0, -1])) for last in (0, 9, -10, -1)]
    assert_agrees(compiled(lookup), lookup, calls)


def test_a_bad_scatter_writes_nothing_outside_its_tensor():
    def add_rows(out, index, rows):
        out.index_add_(0, index, rows)

    fast, index, arena = compiled(add_rows), torch.randint(50, (20_000,)), torch.zeros(3, 50, 32)
    for bad in (50, -1, 2**40):
        with pytest.raises(RuntimeError, match="out of bounds"):  # as eager's scatter_add does
            fast(arena[1], changed(index, -2, bad), torch.ones(20_000, 32))
    assert not arena[::2].any()


def test_a_scatter_into_no_rows_raises():
    def add_rows(x, keep, index):
        return x[keep].index_put((index,), x, accumulate=True)

    x, index = torch.randn(5, 32), torch.zeros(5, dtype=torch.int64)
    assert_agrees(compiled(add_rows), add_rows, [(x, torch.arange(5) < kept, index) for kept in (2, 0)])


@pytest.mark.parametrize("divide", [torch.floor_divide, torch.remainder, torch.fmod])
def test_a_zero_divisor_counts_only_in_a_kept_row(divide):
    def kept(a, b, keep):
        return divide(a[keep], b[keep]).sum()

    a, b = torch.randint(-99, 99, (ROWS,)), torch.randint(1, 9, (ROWS,))
    assert_agrees(compiled(kept), kept, [(a, changed(b, at, 0), even(ROWS)) for at in (-1, -2, 1)])


def test_nan_in_dropped_rows_reaches_neither_results_nor_gradients():
    def summarise(x, keep):
        rows = x[keep].log()
        return rows.sum(), rows.mean(0), rows.amax(), rows.softmax(0), rows.T @ rows

    x = changed(torch.rand(41, 5) + 0.5, ~even(41), torch.nan)
    assert_agrees(compiled(summarise), summarise, [(x, even(41))], grad=True, rtol=1e-4, atol=1e-4)


def test_reductions_of_nothing():
    def defined(x):
        return x[x > 0].mean(), x[x > 0].sum(), x[x > 0].prod()

    def undefined(x):
        return x[x > 0].max()

    for function in (defined, undefined):
        assert_agrees(
            compiled(function), function, [(torch.randn(37),), (-torch.rand(37),), (torch.rand(9),)]
        )


def test_a_failed_check_raises():
    def bounded(x):
        torch._check(x[x > 0].shape[0] <= 8)
        return x[x > 0].sum()

    assert_agrees(compiled(bounded), bounded, [(count - torch.arange(37.0),) for count in (8, 9, 0)])


@pytest.mark.parametrize("size", [2**50, 2**62])
def test_an_impossible_size_raises(size):
    def filled(x, rows):
        return x.new_ones(rows.item(), 4) * x.sum()

    calls = [(torch.randn(7), torch.tensor(rows)) for rows in (6, size, 0)]
    assert_agrees(compiled(filled), filled, calls)


def test_a_negative_size_raises():
    def filled(x, rows):
        return x.new_ones(rows.sum().item(), 4) * x.sum()

    assert_agrees(compiled(filled), filled, [(torch.randn(7), torch.tensor([1, n])) for n in (5, -2, -1)])


def test_malformed_offsets_raise():
    def pool(values, offsets):
        return torch.nested.nested_tensor_from_jagged(values, offsets).sin().sum(1)

    fast, values = compiled(pool), torch.randn(20, 3)
    for offsets in ([0, 12, 4, 20], [0, 4, 12, 21], [-1, 4, 12, 20]):
        with pytest.raises(RuntimeError, match="offsets"):
            fast(values, torch.tensor(offsets))
    assert_agrees(fast, pool, [(values, torch.tensor([0, 4, 4, 20]))])


def test_a_message_stays_text():
    message = 'a "quoted" %s %n {} \\ ??/ */ é\nsecond line'

    def checked(x):
        torch._assert_async(x.sum() > 0, message)
        return x + 1

    with pytest.raises(RuntimeError) as raised:
        compiled(checked)(-torch.ones(3))
    assert message.replace("{}", "{ }") in str(raised.value)
