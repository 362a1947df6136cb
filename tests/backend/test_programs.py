"""Whole programs of the kinds that users bring: one graph, no fallback, and eager's results."""

import pytest
import torch
import torch.nn.functional as F
from torchvision.ops import box_iou

from support import assert_agrees

PROGRAMS = {}


def program(make_arguments, grad=False):
    """`make_arguments(rows, keep)` also gets a mask over that many rows."""

    def register(function):
        PROGRAMS[function.__name__] = function, make_arguments, grad
        return function

    return register


def rows_of(width):
    return lambda rows, keep: (torch.randn(rows, width), keep)


def boxes(count):
    corner = torch.rand(count, 2) * 20
    return torch.cat([corner, corner + 5 + torch.rand(count, 2) * 10], 1)


def offsets_of(lengths):
    return F.pad(lengths.cumsum(0), (1, 0))


def jagged_rows(rows, keep):
    lengths = torch.randint(1, 6, (rows,)) * keep
    lengths[0] += 2
    return torch.randn(int(lengths.sum()), 8), offsets_of(lengths), torch.randn(rows, 8)


@program(
    lambda rows, keep: (torch.randn(rows, 7), torch.where(keep, torch.randint(7, (rows,)), -100)), grad=True
)
def loss_over_labelled_tokens(logits, labels):
    active = labels != -100
    return F.cross_entropy(logits[active], labels[active], reduction="sum") / active.sum().clamp_min(1)


@program(rows_of(3))
def coordinates(x, keep):
    return torch.unravel_index((x > 0).flatten().nonzero()[:, 0], x.shape)


@program(rows_of(3))
def one_row_or_none(x, keep):
    cleared = x.clone()
    cleared[keep.any()] = x[0]
    return x[keep.any()], x.sum().masked_select(keep.all()), cleared


@program(rows_of(3))
def table_of_pairs(points, keep):
    kept = points[keep]
    distances = (kept[:, None] - points).abs().sum(-1)
    return distances, torch.nonzero(kept[:, None, 0] > points[:, 1] + 1)


@program(lambda rows, keep: (boxes(rows), torch.rand(rows, 3) * keep[:, None]))
def class_wise_suppression(corners, scores):
    best, label = scores.max(1)
    keep = best > 0.05
    corners, best, label = corners[keep], best[keep], label[keep]
    order = best.argsort(descending=True)[:10]
    overlap = box_iou(corners[order], corners[order]).triu(1) * (label[order, None] == label[order])
    return torch.cat([corners, best[:, None], label[:, None].float()], 1)[order][(overlap > 0.4).sum(0) == 0]


@program(lambda rows, keep: (torch.randn(rows, 4), torch.randint(rows, (2, rows)), keep), grad=True)
def graph_attention(nodes, edges, keep):
    source, target = edges[:, keep]
    score = F.leaky_relu((nodes[source] * nodes[target]).sum(-1))
    top = score.new_full((len(nodes),), -torch.inf).scatter_reduce(0, target, score.detach(), "amax")
    weight = (score - top[target]).exp()
    weight = weight / torch.zeros_like(top).index_add(0, target, weight)[target]
    return torch.zeros_like(nodes).index_add(0, target, nodes[source] * weight[:, None])


@program(lambda rows, keep: (torch.randint(rows, (2, 3 * rows)), keep))
def relabelled_subgraph(edges, keep):
    inside = edges[:, keep[edges[0]] & keep[edges[1]]]
    number = torch.full(keep.shape, -1)
    number[keep] = torch.arange(keep.sum().item())
    return number[inside], torch.unique(inside, dim=1), torch.bincount(inside[0], minlength=len(keep))


@program(rows_of(9))
def nucleus_filter(logits, keep):
    ranked, order = logits[keep].sort(descending=True)
    dropped = ranked.softmax(-1).cumsum(-1).roll(1, -1) > 0.7
    dropped[..., 0] = False
    return logits[keep].masked_fill(dropped.scatter(1, order, dropped), -torch.inf)


@program(lambda rows, keep: (torch.randn(rows, 6), torch.randn(rows, 3), torch.randn(3, 6, 6)), grad=True)
def experts_with_capacity(tokens, logits, weights):
    gate, choice = logits.softmax(-1).max(-1)
    place = (F.one_hot(choice, 3).cumsum(0) - 1).gather(1, choice[:, None])[:, 0]
    result = tokens.clone()
    for expert in range(3):
        mine = (choice == expert) & (place < 3)
        result[mine] += F.gelu(tokens[mine] @ weights[expert]) * gate[mine].unsqueeze(1)
    return result


@program(lambda rows, keep: (torch.randn(rows, 6, 4), torch.randint(1, 7, (rows,)) * keep), grad=True)
def unpad_and_pad(x, lengths):
    mask = torch.arange(x.shape[1]) < lengths[:, None]
    index = mask.flatten().nonzero().flatten()
    packed = F.layer_norm(x.flatten(0, 1).index_select(0, index), (4,))
    return x.new_zeros(mask.numel(), 4).index_copy(0, index, packed).view_as(x)[:, : lengths.max().item()]


@program(rows_of(3))
def statistics_of_inliers(x, keep):
    kept = x[keep]
    centred = (kept - kept.mean(0)) / (kept.std(0, correction=0) + 1)
    return centred, torch.cdist(kept, kept).sum(1), kept[:, 0].diff(), F.normalize(kept, dim=1) @ x.T


@program(lambda rows, keep: (torch.rand(rows) * keep,))
def speech_segments(energy):
    edges = F.pad((energy > 0.1).int(), (1, 1)).diff()
    starts, ends = (edges == 1).nonzero()[:, 0], (edges == -1).nonzero()[:, 0]
    spans = torch.stack([starts, ends], dim=1)
    return spans[spans[:, 1] - spans[:, 0] >= 2], torch.searchsorted(starts, torch.arange(len(energy)))


@program(rows_of(5), grad=True)
def hard_negative_mining(x, keep):
    loss = F.softplus(x).sum(1)
    negatives = loss[~keep]
    hardest = negatives.topk(min(3 * loss[keep].numel(), negatives.numel())).values
    return (loss[keep].sum() + hardest.sum()) / max(loss[keep].numel(), 1)


@program(jagged_rows, grad=True)
def history_against_a_query(values, offsets, query):
    history = torch.nested.nested_tensor_from_jagged(values, offsets)
    return (F.silu(history * query.unsqueeze(1)) + 1).values()


@program(jagged_rows)
def jagged_summaries(values, offsets, query):
    rows = torch.nested.nested_tensor_from_jagged(values, offsets)
    return rows.relu().sum(1) + query, F.linear(rows, query[:2]).values(), rows.sum(-1).values()


@program(lambda rows, keep: (torch.randint(30, (2 * rows,)), torch.randn(30, 4), keep), grad=True)
def bags_of_known_ids(ids, table, keep):
    pairs = ids.view(-1, 2)[keep]
    starts = torch.arange(pairs.shape[0]) * 2
    return F.embedding_bag(pairs.flatten(), table, starts, mode="mean")


@program(rows_of(4))
def branch_on_a_count(x, keep):
    def centred(x):
        return x[keep] - x[keep].amax(0)

    return torch.cond(keep.any(), centred, lambda x: x[:1] * 0, (x,)).softmax(-1)


@program(lambda rows, keep: (torch.randn(rows, 3, 6, 6), keep, torch.randn(4, 3, 3, 3)), grad=True)
def features_of_kept_images(images, keep, weight):
    maps = F.interpolate(F.conv2d(images[keep], weight, padding=1).relu(), scale_factor=2.0, mode="bilinear")
    return F.avg_pool2d(F.max_pool2d(maps, 2), 3).flatten(1)


@program(lambda rows, keep: (torch.randn(rows, 13, 37) + 9 * (keep.float() - 0.9)[:, None, None],))
def peaks_of_heat_maps(maps):
    return torch.nonzero((F.max_pool2d(maps, 3, 1, 1) == maps) & (maps > 1))


@program(lambda rows, keep: (torch.randn(rows) - 99 * ~keep, torch.randn(rows * 70)))
def close_pairs(first, second):
    return torch.nonzero((second[:, None] - first[first > -9]).abs() < 0.1)


@program(lambda rows, keep: (torch.randint(1 << 62, (rows * 9,)) >> torch.randint(62, (rows * 9,)), keep))
def digits_of_large_keys(keys, keep):
    keys, base = keys.clamp(min=0), keep.shape[0] + 1
    return keys // base, keys % base, keys // 1000, keys % 64


@program(lambda rows, keep: (torch.randn(rows, 4), torch.randint(3, (rows,)), keep), grad=True)
def centres_of_clusters(points, cluster, keep):
    sums = points.new_zeros(3, 4).index_add(0, cluster[keep], points[keep])
    return sums / (torch.bincount(cluster[keep], minlength=3)[:3, None] + 1)


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program(name):
    function, make_arguments, grad = PROGRAMS[name]
    calls = [
        make_arguments(rows, torch.randperm(rows) < kept)
        for rows, kept in ((11, 6), (5, 0), (8, 1), (40, 40))
    ]
    fast = torch.compile(
        function, backend="latebind", fullgraph=True, dynamic=True, options={"fallback": "error"}
    )
    assert_agrees(fast, function, calls[:1], grad, rtol=1e-4, atol=1e-4)
    compiled_already = torch.compiler.set_stance("fail_on_recompile")(fast)
    assert_agrees(compiled_already, function, calls[1:], grad, rtol=1e-4, atol=1e-4)


def test_unique_of_close_repeated_and_scattered_keys():
    def distinct(keys):
        return keys.unique(return_inverse=True, return_counts=True)

    def drawn(choices, count):
        return torch.randint(-(1 << 62), 1 << 62, (choices,))[torch.randint(choices, (count,))]

    # Multiplied by the hash function's constant, these give 0, 1, 2..., which all land in its first slot.
    colliding = torch.arange(500) * (pow(0x9E3779B97F4A7C15, -1, 1 << 64) - (1 << 64))
    calls = [torch.randint(-99, 9999, (5000,)), colliding.repeat(9), drawn(9, 50), drawn(2, 3000)]
    calls += [drawn(choices, 40_000) for choices in (700, 6000, 30_000)]
    fast = torch.compile(distinct, backend="latebind", fullgraph=True, dynamic=True)
    assert_agrees(fast, distinct, [(keys,) for keys in calls])


def test_searchsorted_at_every_short_length():
    def places(edges, needles):
        return torch.searchsorted(edges, needles), torch.searchsorted(edges, needles, right=True)

    needles = torch.cat([torch.arange(-1.0, 9), torch.tensor([torch.nan])])
    fast = torch.compile(places, backend="latebind", fullgraph=True, dynamic=True)
    assert_agrees(fast, places, [(torch.randint(8, (n,)).sort()[0].float(), needles) for n in range(2, 20)])


def test_batch_norm_refuses_one_row_as_eager_does():
    def normalise(x, keep):
        return F.batch_norm(x[keep], None, None, training=True)

    with pytest.raises(ValueError, match="more than 1 value"):
        torch.compile(normalise, backend="latebind", fullgraph=True)(torch.randn(4, 3), torch.arange(4) == 2)


def test_a_transformer_layer_runs_natively():
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    fast = torch.compile(layer, backend="latebind", fullgraph=True, options={"fallback": "error"})
    assert_agrees(fast, layer, [(torch.randn(3, 5, 8),)], rtol=1e-4, atol=1e-4)
