"""Which rows the matmuls and attentions of a program compute, and that its results stay eager's."""

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from fuzz.row_programs import WIDTH, attend, w

import latebind
from latebind._export.flatten import UserInput, flatten_program
from latebind._pipeline import plan
from latebind.lowering.library import ROUTINES
from latebind.lowering.passes import optimise
from latebind.lowering.tensor_ir.interpreter import interpret
from latebind.lowering.tensor_ir.printer import program_text
from support import Interpreted, assert_agrees

BATCH, LENGTH = 3, 8
REAL = torch.tensor([[1, 1, 1, 0, 0, 0, 0, 0], [0, 1, 0, 0, 1, 0, 0, 1], [1, 0, 0, 0, 0, 0, 0, 0]]).bool()
ALL, KEPT = BATCH * LENGTH, int(REAL.sum())


@pytest.fixture
def rows(monkeypatch):
    """The rows of each matmul and the queries of each attention that the interpreter runs, in order."""
    counts = []

    def counting(name, operand):
        reference = ROUTINES[name].reference

        def run(shapes, **arguments):
            counts.append(arguments[operand].shape[:2].numel())
            return reference(shapes, **arguments)

        monkeypatch.setitem(vars(ROUTINES[name]), "reference", run)

    for name, operand in (("matmul", "left"), ("attention", "q"), ("selected_attention", "q")):
        counting(name, operand)
    return counts


def head(x):
    return F.linear(F.layer_norm(F.gelu(F.linear(x, w(0))), (WIDTH,)), w(1), w(2)[0])


def labels_for(real):
    return torch.where(real, 3, -100).flatten()


def agrees(function, rows, grad=False):
    """Compares at several sizes, and leaves in `rows` those of a call with REAL."""
    compiled, x = Interpreted(function, optimise), torch.randn(BATCH, LENGTH, WIDTH)
    masks = torch.zeros_like(REAL), torch.ones_like(REAL), F.one_hot(torch.tensor(9), ALL).view_as(REAL) > 0
    assert_agrees(compiled, function, [(x, mask) for mask in masks], grad, rtol=1e-4, atol=1e-4)
    rows.clear()
    assert_agrees(compiled, function, [(x, REAL)], grad, rtol=1e-4, atol=1e-4)
    return compiled


SELECTIONS = {
    "mask": (lambda x, real: head(x)[real], KEPT),
    "last": (lambda x, real: head(x)[:, -1] + 1, BATCH),
    "shifted mask": (lambda x, real: head(x)[:, 1:][real[:, :-1]], KEPT - 1),
    "ignored labels": (lambda x, real: F.cross_entropy(head(x).flatten(0, 1), labels_for(real)), KEPT),
    "losses": (
        lambda x, real: F.cross_entropy(head(x).flatten(0, 1), labels_for(real), reduction="none"),
        KEPT,
    ),
}
IN_INFERENCE = {
    "where": (lambda x, real: torch.where(real[..., None], head(x), 1.0), KEPT),
    "masked fill": (lambda x, real: head(x).masked_fill(real[..., None], 0), ALL - KEPT),
    "few indices": (lambda x, real: head(x).flatten(0, 1)[real[0].long()], LENGTH),
    "many indices": (lambda x, real: head(x).flatten(0, 1)[real.long().flatten().repeat(2)], ALL),
    "einsum": (lambda x, real: torch.einsum("bsd,dk->bsk", x @ w(1), w(0))[real], KEPT),
    "1 by 1 convolution": (lambda x, real: F.conv1d((x @ w(1)).mT, w(0)[..., None]).mT[real], KEPT),
    "one mask twice": (lambda x, real: (y := head(x))[real] * y[real], KEPT),
    "another reader": (lambda x, real: ((y := head(x))[real], y.sum()), ALL),
    "its own mask": (lambda x, real: (y := head(x))[y[..., 0] > 0], ALL),
    "a product with a mask": (lambda x, real: (head(x) * real[..., None]).sum(1), ALL),
}


@pytest.mark.parametrize("name", [*SELECTIONS, *IN_INFERENCE])
def test_layers_compute_the_rows_that_are_needed(name, rows):
    function, expected = (SELECTIONS | IN_INFERENCE)[name]
    agrees(function, rows)
    assert rows == [expected] * 2


@pytest.mark.parametrize("name", SELECTIONS)
def test_training_computes_those_rows_forward_and_backward(name, rows):
    function, expected = SELECTIONS[name]
    agrees(function, rows, grad=True)
    assert rows == [expected] * 4


def writes_in_between(x, real):
    x = x * 1
    y = head(x.detach()) + x @ w(0)
    x.add_(1)
    return y[real]


def switches_autocast(x, real):
    with torch.autocast("cpu", torch.bfloat16):
        y = x.round() @ w(0).round()
    return y[real].float()


def drops_out(x, real):
    return F.dropout(head(x))[real]


@pytest.mark.parametrize("function", [writes_in_between, switches_autocast, drops_out])
def test_training_moves_no_layer_past_an_effect(function):
    x = torch.randn(BATCH, LENGTH, WIDTH, requires_grad=True)
    results = []
    for run in (function, Interpreted(function, optimise)):
        torch.manual_seed(1)
        results.append(run(x, REAL))
    torch.testing.assert_close(*results)


def encoder(x, mask, **options):
    return attend(attend(x, 0, mask, **options), 1, mask, **options)


def pooled(states, real):
    return (states * real[..., None]).sum(1)


def lowest_bias(real):
    return (~real)[:, None, None] * torch.finfo(torch.float32).min


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x, real: pooled(encoder(x, real[:, None, None]), real), [KEPT] * 8),
        (lambda x, real: pooled(encoder(x, lowest_bias(real)), real), [KEPT] * 8),
        # The second text's first token is padding, but its state is wanted.
        (lambda x, real: encoder(x, real[:, None, None])[:, 0], [*[KEPT + 1] * 6, BATCH, BATCH]),
        (lambda x, real: encoder(x, None, is_causal=True)[:, -1], [*[ALL] * 6, BATCH, BATCH]),
        (lambda x, real: encoder(x, real[:, None, None]), [ALL] * 8),
    ],
)
def test_attention_skips_the_tokens_that_nothing_needs(function, expected, rows):
    agrees(function, rows)
    assert sorted(rows, reverse=True) == expected


@pytest.mark.parametrize("layers", [head, lambda x: encoder(x, None)])
def test_a_product_with_zero_still_spreads_nan_without_a_masked_attention(layers):
    x = torch.randn(BATCH, LENGTH, WIDTH).masked_fill(~REAL[..., None], torch.nan)
    assert Interpreted(lambda x, real: pooled(layers(x), real), optimise)(x, REAL).isnan().all()


def test_nan_in_padding_does_not_reach_the_result():
    def embed(x, real):
        return pooled(encoder(x, real[:, None, None]), real)

    x = torch.randn(BATCH, LENGTH, WIDTH)
    result = Interpreted(embed, optimise)(x.masked_fill(~REAL[..., None], torch.nan), REAL)
    torch.testing.assert_close(result, embed(x, REAL), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("bad_row", [0, 5])
def test_a_bad_index_raises_in_a_row_that_is_dropped_too(bad_row):
    def chosen(x, real, words):
        return head(x + w(0)[words]).gather(-1, words[..., None] * 2)[..., 0].where(real, 0)

    x, words = torch.randn(BATCH, LENGTH, WIDTH), torch.zeros(BATCH, LENGTH, dtype=torch.long)
    calls = [(x, REAL, words.index_fill(1, torch.tensor(bad_row), word)) for word in (1, 9, 99)]
    assert_agrees(Interpreted(chosen, optimise), chosen, calls, rtol=1e-4, atol=1e-4)


def test_the_mask_moves_before_the_layer():
    program = Interpreted(lambda x, weight, keep: F.linear(x, weight).sin()[keep], optimise)
    program(torch.randn(5, 3), torch.randn(16, 3), torch.rand(5) > 0.5)
    assert_expected_inline(
        program_text(program.programs[0], locations=False),
        """\
func(%x0: f32[s0, s1], %x1: f32[s2, s1], %x2: bool[s0]):
  %t0: i64[u0], u0 <= s0 = filter(i0 < s0) %x2[i0]
  allocate %t1
  %t1: f32[1, u0, s1] = map %x0[%t0[i0], i1]
  %t2: f32[1, s1, s2]{s1 * s2, 1, s1} in %x1 = view %x1 from 0
  free %t0
  allocate %t3
  %t3: f32[1, u0, s2] = matmul(left=%t1, right=%t2, bias=None, frozen=False)
  free %t1
  allocate %t4
  %t4: f32[u0, s2] = map sin(%t3[0, i0, i1])
  free %t3
  yield %t4
""",
    )


def test_an_exported_bert_costs_what_its_real_tokens_cost(rows):
    import transformers

    config = transformers.BertConfig(
        vocab_size=50, hidden_size=WIDTH, num_hidden_layers=2, num_attention_heads=2, intermediate_size=32
    )
    bert = transformers.BertModel(config).eval()

    def embed(ids, mask):
        return pooled(bert(input_ids=ids, attention_mask=mask).last_hidden_state, mask)

    args, varying = (torch.randint(50, REAL.shape), REAL.long()), dict.fromkeys((0, 1), torch.export.Dim.AUTO)
    flat = flatten_program(latebind.export(embed, args, dynamic_shapes=(varying, varying), check=False))
    inputs = [args[each.leaf] if isinstance(each, UserInput) else each.tensor for each in flat.inputs]
    (result,) = interpret(plan(flat.graph, flat.constant_inputs), inputs)
    torch.testing.assert_close(result, embed(*args), rtol=1e-4, atol=1e-4)
    assert rows == [KEPT] * 14
