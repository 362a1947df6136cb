"""Jagged tensors: passed in, built in the graph and returned, and never padded."""

import pytest
import torch
import torch.nn.functional as F
from capture.harness import Compiled, check
from torch.nested import nested_tensor_from_jagged

BATCHES = ([3, 5, 2], [1, 0, 4, 0, 2], [1, 1])
WEIGHT = torch.linspace(-1, 1, 24).view(6, 4)


def offsets_of(lengths):
    return torch.tensor([0, *lengths]).cumsum(0)


def batches(*extra_shapes):
    """Values, offsets and a dense tensor with a row for each sequence for each extra shape."""
    return [
        (torch.randn(sum(n), 4), offsets_of(n), *(torch.randn(len(n), *shape) for shape in extra_shapes))
        for n in BATCHES
    ]


def holed_batches():
    def batch(lengths):
        return torch.randn(sum(lengths) + 2 * len(lengths), 4), offsets_of([n + 2 for n in lengths])

    return [(*batch(lengths), torch.tensor(lengths)) for lengths in BATCHES]


def rows_of(values, offsets, lengths=None):
    lengths = offsets.diff() if lengths is None else lengths
    return [values[start : start + length] for start, length in zip(offsets, lengths, strict=False)]


def assert_unpadded(compiled):
    padding = {"segment_pad", "_jagged_to_padded_dense_forward", "_padded_dense_to_jagged_forward"}
    assert not padding & set.union(*compiled.operators())


LIKE_EAGER = {
    "pointwise": lambda x: (x.sin() * 2 + x).relu() - WEIGHT[0],
    "linear": lambda x: F.linear(x, WEIGHT, WEIGHT[:, 0]) @ WEIGHT,
    "norms": lambda x: F.rms_norm(F.layer_norm(x, (4,), WEIGHT[0], WEIGHT[1]), (4,)),
    "layer_norm_over_rows": lambda x: F.layer_norm(x, x.shape[1:]),
    "softmax": lambda x: (F.softmax(x, dim=1), x.softmax(-1)),
    "sums": lambda x: (x.sum(1), torch.sum(x, dim=(1,), keepdim=True), x.mean(1), x.prod(1), x.sum()),
    "integer_sums": lambda x: ((x > 0).sum(1), (x * 3).int().sum(-2)),
    "extremes": lambda x: (x.amax(1), x.amin(1), *x.max(1), x.min(dim=1).indices, x.argmax(1), x.argmin(1)),
    "logic": lambda x: ((x > 1).any(1), (x > -1).all(1)),
    "centre": lambda x: x - x.mean(1, keepdim=True),
    "where": lambda x: torch.where(x > 0, x, 0.5).masked_fill(x < -1, 3),
    "features": lambda x: (torch.cat([x, x.cos()], -1), x.chunk(2, -1)[1], x.sum(-1), x.unsqueeze(-1)),
    "gram": lambda x: x.transpose(1, 2) @ x,
    "one_row": lambda x: (x[1], x.select(0, -1)),
}


@pytest.mark.parametrize("name", LIKE_EAGER)
def test_input_agrees_with_eager(name):
    calls = [(nested_tensor_from_jagged(*batch),) for batch in batches()]
    assert_unpadded(check(LIKE_EAGER[name], calls))


# Each is the function of a whole batch, and of one row of it.
BY_ROW = {
    "softmax": (lambda x: x.softmax(1).values(), lambda row: row.softmax(0)),
    "log_softmax": (lambda x: x.log_softmax(1).values(), lambda row: row.log_softmax(0)),
    "sum": (lambda x: x.sum(1), lambda row: row.sum(0, keepdim=True)),
    "transposed_sum": (
        lambda x: x.unflatten(-1, (2, 2)).transpose(1, 2).sum(2),
        lambda row: row.sum(0).view(1, 2, 2),
    ),
    "prod": (lambda x: x.relu().prod(1), lambda row: row.relu().prod(0, keepdim=True)),
    "centre": (lambda x: (x - x.mean(1, keepdim=True)).values(), lambda row: row - row.mean(0)),
    "scale_by_amax": (
        lambda x: (x * x.amax(1, keepdim=True)).values(),
        lambda row: row * row.amax(0) if len(row) else row,
    ),
    "scale_by_min": (
        lambda x: (x * x.min(1, keepdim=True).values).values(),
        lambda row: row * row.min(0).values if len(row) else row,
    ),
    "layer_norm": (lambda x: F.layer_norm(x, x.shape[1:]).values(), lambda row: F.layer_norm(row, row.shape)),
    "attention_pool": (
        lambda x: (x * F.linear(x, WEIGHT[:1]).softmax(1)).sum(1),
        lambda row: (row * F.linear(row, WEIGHT[:1]).softmax(0)).sum(0, keepdim=True),
    ),
    "gram": (lambda x: x.transpose(1, 2) @ x, lambda row: (row.T @ row)[None]),
}


@pytest.mark.parametrize("name", BY_ROW)
def test_gradients_agree_row_by_row(name):
    whole, by_row = BY_ROW[name]
    compiled = check(
        lambda *parts: whole(nested_tensor_from_jagged(*parts)),
        batches(),
        grad=True,
        reference=lambda *parts: torch.cat([by_row(row) for row in rows_of(*parts)]),
    )
    assert_unpadded(compiled)


def test_rows_with_holes():
    def pool(*parts):
        x = nested_tensor_from_jagged(*parts)
        return (x.softmax(1) * (x - x.mean(1, keepdim=True))).sum(1), x.contiguous().values()

    def by_row(*parts):
        rows = rows_of(*parts)
        return torch.stack([(row.softmax(0) * (row - row.mean(0))).sum(0) for row in rows]), torch.cat(rows)

    assert_unpadded(check(pool, holed_batches(), grad=True, reference=by_row))


def test_dense_operands_with_a_row_for_each_sequence():
    def mix(values, offsets, shift, matrices):
        x = nested_tensor_from_jagged(values, offsets)
        return (torch.where(x > shift, x, shift) @ matrices).values()

    def by_row(values, offsets, shifts, matrices):
        operands = zip(rows_of(values, offsets), shifts, matrices, strict=True)
        return torch.cat([row.maximum(shift) @ matrix for row, shift, matrix in operands])

    assert_unpadded(check(mix, batches((1, 4), (4, 3)), grad=True, reference=by_row))


def test_in_place_update_of_an_input():
    def update(x, shift):
        x += shift
        x *= x._max_seqlen - x._min_seqlen
        return x

    check(update, [(nested_tensor_from_jagged(v, o), shift) for v, o, shift in batches((1, 4))])


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("value_width", [2, 1])
def test_attention_agrees_with_dense_attention_row_by_row(causal, value_width):
    def attend(queries, keys):
        q, k = (x.unflatten(-1, (2, 2)).transpose(-3, -2) for x in (queries, keys))
        v = k.sin() if value_width == 2 else k.sum(-1, keepdim=True)
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal).transpose(-3, -2)

    def whole(q, q_offsets, k, k_offsets):
        return attend(
            nested_tensor_from_jagged(q, q_offsets), nested_tensor_from_jagged(k, k_offsets)
        ).values()

    def by_row(q, q_offsets, k, k_offsets):
        return torch.cat(list(map(attend, rows_of(q, q_offsets), rows_of(k, k_offsets))))

    calls = [
        (*batch, torch.randn(sum(n) + len(n), 4), offsets_of([m + 1 for m in n[::-1]]))
        for batch, n in zip(batches(), BATCHES, strict=True)
    ]
    assert_unpadded(check(whole, calls, grad=True, reference=by_row))


WIDTHS = {
    "uncached": lambda x: x.to_padded_tensor(-1.0),
    "given": lambda x: torch.nested.to_padded_tensor(x, 0.0, (x.shape[0], 3, 4)),
    "after_softmax": lambda x: (x.softmax(1).sin().to_padded_tensor(0.0), x.to_padded_tensor(0.0)),
    "after_reading_the_longest": lambda x: (x * x._max_seqlen).to_padded_tensor(0.0),
}


@pytest.mark.parametrize("name", WIDTHS)
def test_padding_has_eagers_width(name):
    check(lambda *parts: WIDTHS[name](nested_tensor_from_jagged(*parts)), batches())


def test_padding_by_cached_lengths_has_a_gradient():
    calls = [(torch.nested.nested_tensor(rows_of(*batch), layout=torch.jagged),) for batch in batches()]
    check(lambda x: x.sin().to_padded_tensor(0.5), calls, grad=True)


def test_a_returned_tensor_pads_as_eagers_does():
    def weigh(*parts):
        return nested_tensor_from_jagged(*parts).softmax(1)

    batch = batches()[0]
    padded = [function(*batch).to_padded_tensor(0.0) for function in (Compiled(weigh).call, weigh)]
    torch.testing.assert_close(*padded)


def test_a_returned_tensor_shares_the_inputs_raggedness():
    x = nested_tensor_from_jagged(*batches()[0])
    result = Compiled(lambda x: x.softmax(1)).call(x)
    torch.testing.assert_close((result * x).values(), (x.softmax(1) * x).values())


def test_a_returned_tensor_has_a_gradient():
    check(lambda *parts: nested_tensor_from_jagged(*parts).sin() @ WEIGHT.T, batches(), grad=True)


def test_unbind():
    calls = [(torch.randn(sum(n), 4), offsets_of(n)) for n in ([3, 5, 2], [0, 1, 6])]
    check(lambda *parts: nested_tensor_from_jagged(*parts).sin().unbind(), calls, grad=True)


def test_rows_selected_by_a_mask():
    def pool(padded, keep):
        x = nested_tensor_from_jagged(padded[keep], lengths=keep.sum(1))
        return (F.linear(F.layer_norm(x, (4,)), WEIGHT[:4]).softmax(1) * x).sum(1)

    def by_row(padded, keep):
        rows = [row[kept] for row, kept in zip(padded, keep, strict=True)]
        return torch.stack(
            [(F.linear(F.layer_norm(x, (4,)), WEIGHT[:4]).softmax(0) * x).sum(0) for x in rows]
        )

    calls = [(torch.randn(3, 5, 4), torch.randperm(15).view(3, 5) < kept) for kept in (9, 0, 1)]
    check(pool, calls, grad=True, reference=by_row)


def test_built_from_a_list_of_selections():
    def pool(x):
        rows = [x[x[:, 0] > 0], x[x[:, 1] > 0], x]
        built = torch.nested.as_nested_tensor(rows, layout=torch.jagged)
        return built.sum(1), torch.nested.nested_tensor(rows, layout=torch.jagged).to_padded_tensor(0.0)

    check(pool, [(torch.randn(7, 4),), (-torch.rand(5, 4),)])


def test_built_by_a_mask():
    def pool(x):
        return torch.nested.masked_select(x, x > 0).sum(1)

    check(pool, [(torch.randn(3, 5),), (torch.randn(4, 7),)])


def test_built_by_narrowing():
    def pool(x, lengths):
        return torch.nested.narrow(x, 1, 0, lengths, layout=torch.jagged).sum(1)

    def by_row(x, lengths):
        return torch.stack([row[:length].sum(0) for row, length in zip(x, lengths, strict=True)])

    calls = [(torch.randn(len(n), 6, 4), torch.tensor(n)) for n in ([3, 5, 2], [6, 6, 6, 6], [0, 1])]
    check(pool, calls, reference=by_row)


@pytest.mark.parametrize("offsets", [[0, 7, 4, 10], [0, 4, 4, 11], [0, -3, 4, 10]])
def test_malformed_offsets_raise(offsets):
    compiled = Compiled(lambda *parts: nested_tensor_from_jagged(*parts).sum(1))
    with pytest.raises(RuntimeError, match="offsets"):
        compiled.call(torch.randn(10, 4), torch.tensor(offsets))
    compiled.agrees(*batches()[0])


VIEWS = {
    "values": lambda x: x.values(),
    "itself": lambda x: x,
    "reshaped": lambda x: x.unflatten(-1, (2, 2)).values()[1:],
    "transposed": lambda x: x.sin().unflatten(-1, (2, 2)).transpose(1, 2),
    "rows": lambda x: x.sin().unbind(),
}


@pytest.mark.parametrize("name", VIEWS)
def test_views_of_inputs_keep_their_gradient(name):
    batch = torch.randn(5, 4), offsets_of([3, 2])
    Compiled(lambda *parts: VIEWS[name](nested_tensor_from_jagged(*parts))).agrees(*batch, grad=True)
    Compiled(VIEWS[name]).agrees(nested_tensor_from_jagged(*batch), grad=True)


def test_a_returned_tensor_with_holes_has_a_gradient():
    def weigh(*parts):
        return nested_tensor_from_jagged(*parts).sin() * WEIGHT[0]

    values, *layout = holed_batches()[0]
    found = []
    for function in (Compiled(weigh).call, weigh):
        result = function(values.requires_grad_(), *layout)
        found.append(torch.autograd.grad(result, values, result.detach()))
    torch.testing.assert_close(*found)
