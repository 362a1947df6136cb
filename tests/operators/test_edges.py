"""What the table cannot express: bad data, random numbers, shared memory, and complex values in ATen."""

import pytest
import torch
import torch.nn.functional as F

from support import Interpreted, assert_agrees

ENGINES = {
    "interpreter": Interpreted,
    "native": lambda function: torch.compile(function, backend="latebind", dynamic=True),
}


@pytest.fixture(params=ENGINES)
def compiled(request):
    torch.compiler.reset()
    torch.manual_seed(0)
    return ENGINES[request.param]


def test_bad_data_raises_and_the_next_call_works(compiled):
    def function(x, gathered, scattered, embedded, bagged, divisor, repeats, starts):
        return (
            x[gathered],
            x.index_add(0, scattered, x[:3]),
            F.embedding(embedded, x),
            F.embedding_bag(bagged, x, starts),
            gathered // divisor,
            repeats.repeat_interleave(repeats),
        )

    x, good = (
        torch.randn(5, 4),
        [[0, 4, -5], [4, 0, 4], [1, 1, 3], [2, 0, 1], [1, -2, 3], [2, 0, 1], [0, 1, 1]],
    )
    bad = [[0, 5, 0], [-1, 0, 0], [0, 0, -1], [0, 7, 0], [1, 0, 1], [2, -1, 1], [1, 2, 2]]
    calls = [[*good[:place], wrong, *good[place + 1 :]] for place, wrong in enumerate(bad)]
    assert_agrees(compiled(function), function, [(x, *map(torch.tensor, call)) for call in [*calls, good]])


def test_dropout_follows_the_seed(compiled):
    def function(x):
        return F.dropout(x, 0.3), F.dropout(x.T, 0.6)

    x, results = torch.randn(9, 4, requires_grad=True), []
    fast = compiled(function)
    fast(x)
    for run in (function, fast):
        torch.manual_seed(1)
        first, second = run(x)
        results.append([first, second, *torch.autograd.grad(first.sum() + second.square().sum(), x)])
    torch.testing.assert_close(*results)


def test_a_write_reaches_another_input_in_the_same_memory(compiled):
    def function(first, second):
        first.mul_(2)
        return second + 1

    results = []
    for run in (function, compiled(function)):
        memory = torch.arange(9.0)
        results.append([run(memory[:6], memory[3:]), memory])
    torch.testing.assert_close(*results)


def test_complex_values_pass_to_and_from_aten(compiled):
    def function(z, w):
        return (z.T * w.conj().T).sinh().conj() * 2, (z * 2).conj().cosh().abs()

    z, w = torch.randn(2, 3, 4, dtype=torch.complex64)
    assert_agrees(compiled(function), function, [(z, w), (z.conj(), w.conj())])


def test_views_of_complex_values_share_memory_as_in_eager(compiled):
    def function(z):
        doubled = z * 2
        return z[1:, ::2], z.imag, z.clone(), doubled, doubled.T, doubled.real

    z = torch.randn(3, 4, dtype=torch.complex64)
    outcomes = []
    for run in (function, compiled(function)):
        results = run(given := z.clone())
        given.add_(1j)
        results[3].sub_(5)
        outcomes.append([results, [result.stride() for result in results]])
    torch.testing.assert_close(*outcomes)


def test_ctc_loss_takes_its_lengths_from_data():
    def function(logits, labels, durations):
        given = labels > 0
        return F.ctc_loss(logits.log_softmax(2), labels[given], durations, given.sum(1), reduction="none")

    logits, fast = torch.randn(6, 3, 5), Interpreted(function)
    labels = [[[1, 1, 2, 0], [4, 0, 0, 0], [3, 2, 3, 4]], [[0] * 4] * 3, [[2, 0, 0, 0], [0] * 4, [0] * 4]]
    # The third is too short for the first labels, and the last two are out of range.
    durations = [[6, 3, 5], [6, 1, 4], [3, 1, 4], [7, 3, 5], [6, -1, 5]]
    calls = [(logits, torch.tensor(each), torch.tensor(times)) for each in labels for times in durations]
    assert_agrees(fast, function, calls, grad=True)
    assert not fast.fallbacks


def test_a_view_may_start_before_its_input(compiled):
    def function(x):
        return x.as_strided((2, 2), (1, 2), 1), x.as_strided((3,), (2,), 0) + 1

    x = torch.arange(20.0)[5:15]
    torch.testing.assert_close(compiled(function)(x), function(x))


def test_a_view_of_an_input_starts_where_data_says(compiled):
    def function(x, where):
        i, j = where.tolist()
        return x[i], x[:, j], x[i + 1, j]

    calls = [(torch.randn(5, 6, 3), torch.tensor(where)) for where in ([1, 2], [-2, -3], [0, 0])]
    assert_agrees(compiled(function), function, calls)


def test_batch_norm_updates_its_statistics_at_any_size():
    def function(x, mean, variance):
        return F.batch_norm(x, mean, variance, training=True)

    calls = [(torch.randn(n, 2, 5, n + 1), torch.randn(2), torch.rand(2)) for n in (3, 6)]
    assert_agrees(Interpreted(function), function, calls)


def test_indexing_no_rows_raises_even_if_there_are_no_columns(compiled):
    def first(x, rows, columns):
        return x[rows][:, columns][torch.tensor([0])]

    some, none = torch.tensor([True, False, True]), torch.zeros(3, dtype=torch.bool)
    calls = [(torch.randn(3, 3), rows, columns) for rows in (some, none) for columns in (some, none)]
    assert_agrees(compiled(first), first, calls)


def test_an_empty_batch_has_no_statistics_to_compute(compiled):
    def normalised(x, weight):
        return F.group_norm(x, 1, weight, weight)

    assert_agrees(compiled(normalised), normalised, [(torch.randn(0, 2), torch.randn(2))])
