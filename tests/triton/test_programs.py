"""Every primitive gives eager's results with its blocks shuffled, and compiles for real GPUs."""

import functools

import pytest
import torch
import torch.nn.functional as F

from latebind._capture.operators import segment_attention
from latebind.lowering.library import ROUTINES
from latebind.runtime_ext.gpu import library


def rows(width, counts=(300, 2, 37)):
    return [(torch.randn(count, width),) for count in counts]


def with_empty_selection(calls):
    return [*calls, (-calls[-1][0].abs(),)]


def check(target, function, calls, **how):
    target.check(function, calls, **how)
    target.assert_cubins()


def test_compaction_keeps_order(target):
    check(target, lambda x: (x[x > 0], x.relu().nonzero()), with_empty_selection(rows(9, (700, 2, 114))))
    assert target.size_reads == 4


def test_sizes_stay_on_the_device_between_kernels(target):
    def weighted(x):
        kept = x[x[:, 0] > 0]
        again = kept[kept[:, 1] > 0]
        return (again.cumsum(0) * torch.arange(again.shape[0], device=x.device)[:, None]).sum(0) / len(x)

    check(target, weighted, with_empty_selection(rows(4, (1300, 2, 37))))
    assert target.size_reads == 0


def test_the_first_of_no_elements_is_not_read(target):
    def scaled_by_first(x):
        kept = x[x > 0].cumsum(0)
        distinct = (x[x > 0] * 3).long().unique()
        return (kept[:1] * kept).sum(), (distinct[:1] * distinct).sum()

    check(target, scaled_by_first, with_empty_selection(rows(3)))


def test_a_weighted_sum_that_would_overflow_is_normalised_first(target):
    def weighted(x):
        return ((x / 1e38).softmax(1) * x).sum(1)

    check(target, weighted, [*rows(9, (5, 2)), (torch.full((3, 9), 2e38),)])


def test_a_count_bounded_by_one_that_is_no_longer_computed(target):
    def share(x):
        ones = x.new_ones(x[x > 0].shape[0], 1)
        shifted = ones + (ones % 2 == 0)
        return (shifted / 4)[shifted > 0].mean()

    target.check(share, rows(3))


def test_gradients_through_a_filter(target):
    check(target, lambda x: x[x[:, 0] > 0].log_softmax(1).tanh(), with_empty_selection(rows(5)), grad=True)


def test_reductions_along_rows_down_columns_and_over_everything(target):
    def statistics(x):
        return x.softmax(1), x.amin(0), x.argmax(1), (x > 3).any(), x.sum()

    calls = [(torch.randn(3, 9000),), (torch.randn(130, 7),), (torch.randn(5, 2),)]
    calls[1][0][5, 3] = torch.nan
    check(target, statistics, calls, atol=1e-3)


def test_scans(target):
    def running(x):
        return x.flatten().cumsum(0), (x > 0).cumsum(1), x.clamp(0.5, 2).cumprod(1)

    check(target, running, rows(11))


def test_the_last_write_to_an_element_wins(target, request):
    # On several threads, eager's own writes race.
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)

    def overwritten(x, index):
        return torch.zeros(7, x.shape[1], device=x.device).index_put((index,), x)

    check(target, overwritten, [(torch.randn(n, 3), torch.randint(-7, 7, (n,))) for n in (2500, 4)], atol=0)


@pytest.mark.parametrize(
    ("reduce", "dtype"), [("amax", torch.float32), ("prod", torch.float64), ("sum", torch.int8)], ids=str
)
def test_scatters_that_combine(target, reduce, dtype):
    def combined(base, index, x):
        return base.scatter_reduce(0, index, x, reduce)

    def call(n):
        base, x = (torch.randn(size).mul(2).to(dtype) for size in (n // 3, n))
        if dtype.is_floating_point:
            base[0], x[1] = -torch.tensor(torch.nan), -torch.tensor(torch.nan)
        return base, torch.randint(n // 3, (n,)), x

    check(target, combined, [call(1100 if reduce != "prod" else 45), call(9)])


def test_deterministic_sums_do_not_depend_on_the_order_of_blocks(target):
    def summed(x, index):
        return torch.zeros(3, 8, device=x.device).index_add(0, index[x[:, 0] > 0], x[x[:, 0] > 0])

    arguments = torch.randn(400, 8) * 1000, torch.randint(3, (400,))
    compiled = target.compile(summed)
    compiled(*target.moved(arguments))
    torch.use_deterministic_algorithms(True)
    try:
        first, second = (compiled(*target.moved(arguments)) for _ in range(2))
    finally:
        torch.use_deterministic_algorithms(False)
    assert ["atomic_add" in graph.source for graph in target.graphs] == [True, False]
    assert torch.equal(first, second)
    torch.testing.assert_close(first.cpu(), summed(*arguments), rtol=1e-4, atol=0.1)
    target.assert_cubins()


def test_every_function_and_dtype(target):
    names = "exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"
    names += " erf erfc sigmoid lgamma sqrt rsqrt floor ceil trunc round neg signbit"
    unary = [getattr(torch, name) for name in names.split()]
    binary = [torch.pow, torch.atan2, torch.hypot, torch.nextafter, torch.fmod, torch.copysign, torch.maximum]
    on_integers = [torch.floor_divide, torch.remainder, torch.fmod, torch.bitwise_right_shift, torch.pow]
    dtypes = [torch.bfloat16, torch.float16, torch.float64, torch.int16, torch.uint8, torch.bool]

    def everything(x, y, i, j):
        return (
            [function(x) for function in unary] + [function(x, y) for function in binary],
            [function(i, j) for function in on_integers] + [i << j, (i.double() / 3).exp()],
            [(y.abs() * 7).to(dtype) for dtype in dtypes],
        )

    x = torch.tensor([0.0, -0.0, 0.3, -0.7, 1.5, 2.5, -9.25, 1e-8, torch.inf, torch.nan])
    integers = torch.randint(-9, 9, (10,)), torch.randint(1, 5, (10,))
    check(target, everything, [(x, torch.randn(10), *integers)], rtol=1e-5, atol=1e-6)


def test_branches_and_loops(target):
    def halved(x):
        kept = x[x[:, 0] > 0]
        total = torch.cond(kept.sum() > 0, lambda k: k.sum(0), lambda k: -k.amax(0), (kept,))
        return torch.while_loop(lambda t: t.abs().sum() > 1, lambda t: (t / 2,), (total,))[0]

    check(target, halved, [(torch.randn(40, 3) + torch.tensor([0, shift, shift]),) for shift in (2, -2)])


def test_sizes_read_from_tensors(target):
    def cropped(x, bounds, scale):
        start, stop = bounds.tolist()
        return x[start:stop] * scale.item(), x.repeat_interleave(bounds[0], 0).sum(0)

    check(
        target, cropped, [(torch.randn(9, 2), torch.tensor(b), torch.tensor(0.1)) for b in ((2, 7), (0, 0))]
    )


def test_sorting_and_searching(target):
    def ranked(x):
        values, inverse = (x * 3).long().unique(return_inverse=True)
        return values, inverse, x.topk(2).indices, torch.bucketize(x, x[0].sort().values)

    check(target, ranked, rows(6))


def test_unique_rows(target):
    def distinct(x):
        kept = x[x[:, 0] > 0]
        return (kept * 3).long().unique(dim=0, return_inverse=True, return_counts=True)

    check(target, distinct, with_empty_selection(rows(2, (2500, 5))))


def test_the_library_has_the_routines_that_are_described_as_on_a_gpu():
    assert {name for name, routine in ROUTINES.items() if routine.on_gpu} == set(ROUTINES) & set(
        library.__all__
    )


def test_convolutions_and_their_gradients(target):
    def convolved(x, weight):
        kept = x[x[:, 0, 0, 0] > 0]
        return F.conv_transpose2d(
            F.conv2d(kept, weight, stride=2, padding=1), weight, stride=2, output_padding=1
        )

    target.check(convolved, [(torch.randn(n, 2, 6, 7), torch.randn(4, 2, 3, 3)) for n in (9, 5)], grad=True)


def test_suppression_across_several_runs(target):
    nms = pytest.importorskip("torchvision").ops.nms
    corners = torch.rand(700, 2) * 100
    boxes = torch.cat([corners, corners + torch.rand(700, 2) * 30], 1)
    target.check(lambda boxes, scores: nms(boxes, scores, 0.3), [(boxes, torch.randperm(700).float())])


@pytest.mark.parametrize("causal", [False, True])
def test_attention_and_its_gradients(target, causal):
    def attended(q, k, v, q_offsets, kv_offsets):
        return segment_attention.segment_attention(q, k, v, q_offsets, kv_offsets, 0.2, causal)[0]

    offsets = torch.tensor([1, 41, 41, 44, 47]), torch.tensor([0, 35, 39, 39, 42])
    tensors = torch.randn(48, 2, 70), torch.randn(43, 2, 70), torch.randn(43, 2, 70)
    check(target, attended, [(*tensors, *offsets)], grad=True)


def test_mutation_and_operators_that_run_in_aten(target):
    def updated(x):
        x[x < 0] = 0
        return torch.special.i0(x[x[:, 0] > 0])

    target.check(updated, rows(3), fallback="allow")


def test_random_numbers_run_in_aten(interpreter):
    def noisy(x):
        return torch.nn.functional.dropout(x[x > 0], 0.5) + torch.rand(())

    x, results = torch.randn(40), []
    for run in (noisy, interpreter.compile(noisy, fallback="allow")):
        torch.manual_seed(3)
        results.append(run(x))
    torch.testing.assert_close(*results)
