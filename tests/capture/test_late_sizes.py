"""Programs in which several late sizes meet."""

import copy

import export.harness
import pytest
import torch
import torch.nn.functional as F
import torchvision
from capture.harness import Compiled, check, keeping
from torch import nn

import latebind

EQUAL_OR_ONE = [(4, 4), (5, 1), (1, 3), (0, 0), (0, 1), (1, 0), (1, 1)]


def two_selections(counts):
    return [(torch.randn(6, 3), keeping(a, 6), torch.randn(7, 3), keeping(b, 7)) for a, b in counts]


def assigned(target, index, value):
    target[index] = value
    return target


BROADCASTS = {
    "arithmetic": lambda a, b: (a - b) * a / (b.abs() + 1),
    "where": lambda a, b: torch.where(a > 0, b, a),
    "loss": lambda a, b: F.mse_loss(a, b, reduction="sum"),
    "cosine_similarity": F.cosine_similarity,
    "outer": lambda a, b: a[:, None] * b[None],
    "batched_matmul": lambda a, b: a[:, None] @ b[:, :, None],
    "indices": lambda a, b: a.sum(0).outer(b.sum(0))[a.argmax(1), b.argmax(1)],
}


@pytest.mark.filterwarnings("ignore:Using a target size")
@pytest.mark.parametrize("name", BROADCASTS)
def test_two_counts_broadcast(name):
    check(lambda x, p, y, q: BROADCASTS[name](x[p], y[q]), two_selections(EQUAL_OR_ONE), grad=True)


def _classes(x):
    return (x > 0).long()


# Eager wants these operands to have as many rows as each other.
PAIRED = {
    "binary_cross_entropy": lambda a, b: F.binary_cross_entropy(a.sigmoid(), b.detach().sigmoid()),
    "with_logits": lambda a, b: F.binary_cross_entropy_with_logits(a, b.sigmoid(), reduction="none"),
    "multilabel_margin": lambda a, b: F.multilabel_margin_loss(a, _classes(b) - 1, reduction="none"),
    "gaussian": lambda a, b: F.gaussian_nll_loss(a, -a, b.exp(), full=True, eps=0.5, reduction="none"),
    "gaussian_by_row": lambda a, b: F.gaussian_nll_loss(a, -a, b[:, 0].exp()),
    "gaussian_by_column": lambda a, b: F.gaussian_nll_loss(a, -a, b[:, :1].exp(), reduction="sum"),
    "classes_of_tokens": lambda a, b: F.cross_entropy(a[:, :2, None] * a[:, None], _classes(b)),
    "classes_of_voxels": lambda a, b: F.nll_loss(
        a[:, :2, None, None, None] * a[:, None, None, :, None],
        _classes(b)[:, None, :, None],
        reduction="none",
    ),
    "bilinear": lambda a, b: F.bilinear(a, b, torch.arange(18.0).view(2, 3, 3)),
    "trapezoid": lambda a, b: torch.trapezoid(a, b[:, 0], dim=0),
    "cumulative_trapezoid": lambda a, b: torch.cumulative_trapezoid(a, b[:, 0], dim=0),
    "repeat_interleave": lambda a, b: a.repeat_interleave(_classes(b).sum(1), 0),
    "prelu": lambda a, b: F.prelu(a.T, b[:, 0]),
}


@pytest.mark.parametrize("name", PAIRED)
def test_two_counts_that_must_agree(name):
    def program(x, p, y, q):
        return PAIRED[name](x[p], y[q])

    calls = two_selections([(4, 4), (0, 0), (1, 1)])
    compiled = check(program, calls, grad=True)
    assert "eager_call" not in "".join(graph.code for graph in compiled.graphs)
    export.harness.check(program, calls)  # It fails on a fallback.


@pytest.mark.parametrize("name", PAIRED)
def test_two_counts_that_differ_do_as_in_eager(name):
    def program(x, p, y, q):
        return PAIRED[name](x[p], y[q])

    compiled = torch.compile(program, backend="latebind", fullgraph=True, options={"fallback": "error"})
    for call in two_selections([(3, 3), (4, 2), (4, 1), (1, 3), (2, 0)]):
        try:
            expected = program(*call)
        except (RuntimeError, ValueError) as error:
            # Where eager has a ValueError, the assertion that Dynamo adds may come first.
            with pytest.raises((type(error), RuntimeError), match=r"test_late_sizes\.py:\d+, in"):
                compiled(*call)
        else:
            torch.testing.assert_close(compiled(*call), expected)


def test_a_negative_variance_raises():
    def loss(x, keep):
        return F.gaussian_nll_loss(x[keep], -x[keep], x[keep])

    compiled = torch.compile(loss, backend="latebind", fullgraph=True, options={"fallback": "error"})
    x = torch.tensor([1.0, -1.0, 2.0])
    torch.testing.assert_close(compiled(x, x > 0), loss(x, x > 0))
    with pytest.raises(ValueError, match="negative"):
        compiled(x, x < 2)


WRITES = {
    "add_": lambda x, p, b: x[p].add_(b),
    "slice": lambda x, p, b: assigned(x.clone(), slice(p.sum().item()), b),
    "mask": lambda x, p, b: assigned(x.clone(), p, b),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_written_value_broadcasts(name):
    calls = two_selections([(4, 4), (5, 1), (0, 0), (0, 1), (1, 1)])
    compiled = check(lambda x, p, y, q: WRITES[name](x, p, y[q]), calls, grad=True)
    with pytest.raises(RuntimeError):
        compiled.call(*two_selections([(1, 3)])[0])


def test_counts_that_do_not_broadcast_raise():
    compiled = Compiled(lambda x, p, y, q: x[p] + y[q])
    for call in two_selections([(2, 3), (0, 2), (2, 0)]):
        with pytest.raises(RuntimeError, match="broadcast"):
            compiled.call(*call)


def test_a_count_broadcasts_with_an_input_size():
    check(lambda x, p, y, q: x * y[q], two_selections([(0, 6), (0, 1)]), grad=True)


def test_late_integers_as_subscripts():
    def pick(x, where):
        i, j = where.tolist()
        return x[i], x[:, j], x[..., i, None, 1:], x[i + 1, j], assigned(x.clone(), (i, slice(j)), 2.0)

    check(
        pick, [(torch.randn(5, 6, 3), torch.tensor(where)) for where in ([1, 2], [-1, -3], [0, 0])], grad=True
    )


def test_slices_and_pads_with_any_bounds():
    def crop(x, bounds):
        start, stop = bounds.tolist()
        return x[start:stop], x[:, start::2], F.pad(x, (start, 1))

    bounds = ([1, 3], [-2, 40], [4, 2], [0, 0], [-5, -1])
    check(crop, [(torch.randn(5, 6), torch.tensor(each)) for each in bounds], grad=True)


def test_batch_norm_tracks_its_statistics():
    ours = nn.BatchNorm1d(3)
    theirs = copy.deepcopy(ours)
    calls = [(torch.randn(6, 3), keeping(kept, 6)) for kept in (4, 0, 2)]
    compiled = check(
        lambda x, keep: ours(x[keep]), calls, grad=True, reference=lambda x, keep: theirs(x[keep])
    )
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    with pytest.raises(RuntimeError, match="more than 1 value"):
        compiled.call(torch.randn(6, 3, requires_grad=True), keeping(1, 6))


def test_transformer_layer_on_kept_tokens():
    layer = nn.TransformerEncoderLayer(8, 2, 12, dropout=0.0, batch_first=True)
    calls = [(torch.randn(2, 6, 8), keeping(kept, 6)) for kept in (4, 1)]
    check(
        lambda x, keep: layer(x[:, keep]), calls, grad=True, weights=list(layer.parameters()), dynamic=False
    )


@pytest.mark.parametrize("need_weights", [False, True])
def test_multi_head_attention_on_a_kept_batch(need_weights):
    layer = nn.MultiheadAttention(8, 2, batch_first=True).eval()

    def attend(x, keep):
        x = x[keep]
        return layer(x, x, x, key_padding_mask=x[..., 0] > 9, need_weights=need_weights)[0]

    check(attend, [(torch.randn(6, 3, 8), keeping(kept, 6)) for kept in (4, 1)], dynamic=False)


def test_attention_gives_zero_where_the_mask_hides_every_key():
    def attend(q, k, mask):
        return F.scaled_dot_product_attention(q, k, k.sin(), attn_mask=mask, enable_gqa=True)

    mask = torch.rand(5, 7) > 0.5
    mask[2] = False
    compiled = check(attend, [(torch.randn(3, 4, 5, 8), torch.randn(3, 2, 7, 8), mask)], grad=True)
    assert "bmm" in compiled.operators()[0]


def test_nms_may_keep_fewer_than_two_boxes():
    def detect(boxes, scores):
        confident = scores > 0.5
        return torchvision.ops.nms(boxes[confident], scores[confident], 0.5)

    boxes = torch.tensor([[0.0, 0, 2, 2], [0, 0, 2, 2.1], [5, 5, 6, 6]])
    check(detect, [(boxes, torch.tensor(scores)) for scores in ([0.9, 0.8, 0.7], [0.9, 0.8, 0], [0.0, 0, 0])])


@pytest.mark.parametrize("labels", [[0, -1], [0, 3]])
def test_one_hot_rejects_labels_out_of_range(labels):
    with pytest.raises(RuntimeError, match="Class values"):
        Compiled(lambda labels: F.one_hot(labels, 3)).call(torch.tensor(labels))


def test_a_function_without_a_form_runs_whole():
    calls = [(torch.randn(6, 3), keeping(kept, 6)) for kept in (4, 0, 1)]
    compiled = check(lambda x, keep: torch.kron(x[keep], x[:2]).sum(1), calls, grad=True)
    assert "eager_call" in compiled.operators()[0]


def test_a_gradient_formula_that_asks_runs_in_eager():
    calls = [(torch.randn(6, 3), keeping(kept, 6)) for kept in (4, 0, 1)]
    forward, backward = check(lambda x, keep: x[keep].cumprod(0).sin(), calls, grad=True).operators()
    assert "cumprod" in forward
    assert "eager_call_backward" in backward


def test_forms_apply_under_inference_mode():
    def mix(x, p, y, q):
        return (x[p] - y[q]).diff(dim=0), x[p].tensor_split(2), torch.kron(x[p], y)

    with torch.inference_mode():
        check(mix, two_selections([(4, 4), (3, 1), (0, 0)]))


def test_factories_and_layout_questions():
    def build(x, keep):
        kept = x[keep].T
        kept = kept if kept.is_contiguous() else kept.contiguous()
        halves = torch.cat([kept, kept.sin()], 1).chunk(2, 1)
        count = kept.shape[1]
        return halves, torch.hann_window(count), torch.as_tensor([count, 2]), x.roll(count, 0)

    check(build, [(torch.randn(6, 3), keeping(kept, 6)) for kept in (4, 0, 1)], grad=True)


def test_a_lookup_in_a_constant_is_not_a_constant():
    check(lambda x, i: x * torch.tensor([12345])[i].item(), [(torch.randn(2), torch.tensor([0]))])


def test_one_selected_element_is_viewed_as_a_scalar():
    def only(x, keep):
        kept = x[keep]
        views = kept.view([]), kept.reshape(()), kept.view_as(x.sum()), torch.view_copy(kept, [])
        return [x * view + view.dim() for view in views]

    compiled = check(only, [(torch.randn(6), keeping(1, 6))], grad=True)
    for kept in (0, 3):
        with pytest.raises(RuntimeError):
            compiled.call(torch.randn(6), keeping(kept, 6))


@pytest.mark.parametrize("squeeze", [torch.squeeze_copy, torch.ops.aten.squeeze.default])
def test_no_spelling_of_squeeze_guesses_a_rank(squeeze):
    with pytest.raises(latebind.CaptureError):
        Compiled(lambda x: x * squeeze(x[x > 0]).dim()).call(torch.tensor([1.0, -1.0]))


def test_a_bool_from_data_counts_as_an_integer():
    def count(x):
        first, second, size = (x[0] > 0).item(), (x[1] > 0).item(), (x > 0).sum().item()
        return x * (2 * first + second) - (1 - second) * 0.5, x + (size - first) + first * second * 1.5

    check(count, [(torch.tensor(values),) for values in ([1.0, -1.0], [-1.0, 2.0], [3.0, 2.0])])
