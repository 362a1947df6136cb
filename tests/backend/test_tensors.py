"""Strides, aliasing, mutation and dtypes are eager's."""

import pytest
import torch

from support import assert_agrees


def compiled(function):
    return torch.compile(function, backend="latebind", fullgraph=True, dynamic=True)


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.randn(211)[1:].view(2, 3, 5, 7),
        lambda: torch.randn(2, 3, 5, 14)[..., ::2],
        lambda: torch.randn(2, 1, 5, 1).expand(2, 3, 5, 7),
        lambda: torch.randn(2, 3, 5, 7).contiguous(memory_format=torch.channels_last),
    ],
    ids=["offset", "strided", "expanded", "channels_last"],
)
def test_inputs_of_any_stride(make):
    def select(x):
        return x[x > 0] * 2, (x > 1).nonzero(), x.cos(), x.sum(1)

    x = make()
    for ours, eagers in zip(compiled(select)(x), select(x), strict=True):
        torch.testing.assert_close(ours, eagers, check_stride=True)


def test_outputs_share_memory_as_in_eager():
    def views(x):
        kept = x[x[:, 0] > 0] * 2
        return kept, kept[:, 1], kept.T, x[1:], x + 1, x + 1, x.clone()

    def sharing(tensors):
        memory = [tensor.untyped_storage().data_ptr() for tensor in tensors]
        return [memory.index(block) for block in memory], [tensor.stride() for tensor in tensors]

    x = torch.randn(9, 4)
    ours, eagers = compiled(views)(x), views(x)
    torch.testing.assert_close(ours, eagers)
    assert sharing([x, *ours]) == sharing([x, *eagers])


def test_mutated_inputs():
    def update(a, b, c, index):
        old = a.clone()
        a.copy_(b.flip(0))
        b.copy_(old)
        c.index_add_(0, index, c[index])
        c[c > 1] = 0
        return old, a + c, c.sum().item()

    calls = [(*torch.randn(3, n).clone().unbind(), torch.randint(n, (5,))) for n in (7, 40)]
    calls = [tuple(x.clone() for x in call) for call in calls]
    assert_agrees(compiled(update), update, calls)


@pytest.mark.parametrize("pair", [lambda x: (x, x), lambda x: (x[:30], x[10:])], ids=["same", "overlapping"])
def test_a_write_is_seen_through_an_alias(pair):
    def update(a, b):
        before = b[b > 0]
        a.sub_(before.mean())
        return before, b[b > 0]

    ours = torch.randn(45)
    eagers = ours.clone()
    torch.testing.assert_close((compiled(update)(*pair(ours)), ours), (update(*pair(eagers)), eagers))


def test_outputs_outlive_later_calls_and_hold_only_their_own_memory():
    def select(x):
        return x[x > 3] * 2

    fast, inputs = compiled(select), [torch.randn(size) for size in (300_000, 20, 300_000)]
    outputs = [fast(x) for x in inputs]
    torch.testing.assert_close(outputs, [select(x) for x in inputs])
    assert all(output.untyped_storage().nbytes() == output.nbytes for output in outputs)


def test_unique_integers_close_together_and_far_apart():
    def distinct(keys):
        return torch.unique(keys, return_inverse=True, return_counts=True)

    extremes = torch.tensor([2**63 - 1, -(2**63), 0, 2**63 - 1])
    spreads = [torch.randint(-top, top, (30_000,)) for top in (1, 1000, 10**6, 10**15)]
    assert_agrees(compiled(distinct), distinct, [(keys,) for keys in (extremes, *spreads)])


def test_a_long_sum_is_as_accurate_as_eagers():
    def sums(x):
        return x[x > 0].sum(), x.view(-1, 2).sum(0), x.view(20, -1).sum(1)

    x = torch.full((8_000_000,), 0.1)
    exact = [total.float() for total in sums(x.double())]
    torch.testing.assert_close(list(compiled(sums)(x)), exact, rtol=5e-7, atol=0)


def test_a_threshold_decides_as_its_function_does_near_the_crossing():
    def above(x):
        return x.sigmoid() > 0.3, x.exp() <= 0.3

    def functions(x):
        return x.sigmoid(), x.exp()

    crossings = torch.tensor([0.3]).logit(), torch.tensor([0.3]).log()
    near = [
        crossing + torch.linspace(-1, 1, 4001) * width for crossing in crossings for width in (1e-5, 1e-3, 50)
    ]
    x = torch.cat([*near, torch.tensor([torch.nan, torch.inf, -torch.inf])])
    sigmoid, exp = compiled(functions)(x)
    torch.testing.assert_close(compiled(above)(x), (sigmoid > 0.3, exp <= 0.3))


@pytest.mark.parametrize("width", [1, 5, 64, 1100])
def test_one_long_segment_among_short_ones(width):
    def pool(values, offsets):
        rows = torch.nested.nested_tensor_from_jagged(values, offsets)
        return (rows.softmax(1) * rows).sum(1)

    lengths = torch.tensor([3] * 50 + [0, 3000, 1] + [7] * 40)
    offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
    values = torch.randn(int(offsets[-1]), width)
    expected = torch.stack([(row.softmax(0) * row).sum(0) for row in values.split(lengths.tolist())])
    torch.testing.assert_close(compiled(pool)(values, offsets), expected, rtol=1e-4, atol=1e-5)
