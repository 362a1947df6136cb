"""Which graphs become int8 calls. They run in the reference interpreter."""

import pytest
import torch
from expecttest import assert_expected_inline
from int8.layers import INT8, Layer, calls_in, ops, rounded, rounded_dynamically
from torch import nn
from torch.nn import functional

import latebind
from latebind._export.flatten import Weight, flatten_program
from latebind.lowering.frontend.whole_graph import lower_graph
from latebind.lowering.passes import fuse_maps, optimise
from latebind.lowering.passes.quantised import use_int8_kernels
from latebind.lowering.tensor_ir.interpreter import interpret
from latebind.lowering.tensor_ir.printer import program_text
from latebind.lowering.tensor_ir.verifier import verify

UINT8 = (0, 255, torch.uint8)
TO_INT8, TO_FLOATS = ("int8_linear", torch.int8), ("int8_linear", torch.float32)
IN_FLOATS = ("matmul", torch.float32)


class Model(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.layer = function, Layer(functional.linear, 8, 8)

    def forward(self, x):
        return self.function(self.layer, x)


def lowered(function, x):
    model = Model(function)
    flat = flatten_program(latebind.export(model, (x,), dynamic_shapes=({0: torch.export.Dim("rows")},)))
    weights = [each.tensor for each in flat.inputs if isinstance(each, Weight)]
    return model, lower_graph(flat.graph, flat.constant_inputs), weights


def given(x):
    return rounded(x, 0.03, 2)


def result(x):
    return rounded(x, 0.02, -3)


def shared(layer, x):
    y = layer(given(x))
    return result(y.relu()), y


def per_token(layer, x):
    scales, zeros = ops.choose_qparams_per_token_asymmetric(x, torch.int8)
    integers = ops.quantize_per_token(x, scales, zeros, *INT8)
    return layer(ops.dequantize_per_token(integers, scales, zeros, *INT8, torch.float32)[x[:, 0] > 0])


def scaled_along_the_sum(layer, x):
    return given(x) @ ops.dequantize_per_channel(layer.weight, layer.scales, None, 0, *INT8)


def by_hand(layer, x):
    integers = ops.quantize_per_tensor(x, 0.03, 2, *INT8)
    return ((integers.float() - 2) * 0.03) @ (layer.weight.float() * layer.scales)


def quantised_by_hand(layer, x):
    integers = (3 + torch.round(layer(given(x)) / 0.02)).clamp(max=127).clamp(min=-128).to(torch.int8)
    return integers.float()


def dequantised_in_another_order(layer, x):
    integers = ops.quantize_per_tensor(x, 0.03, 2, *INT8)
    return ((integers.float() + -2) / 32 * 0.5) @ (layer.scales * layer.weight.float())


def pooled(layer, x):
    y = result(layer(given(x)))
    return result(functional.max_pool1d(result(functional.hardtanh(y))[:, None], 3, 2, 1))


def wrapping(layer, x):
    """Eager subtracts an int8 zero point in int8."""
    weight = ops.dequantize_per_channel(layer.weight, layer.scales, (layer.zeros + 100).char(), 0, *INT8)
    return given(x) @ weight.T


CASES = {
    "gather": (lambda layer, x: result(layer(given(x)[x[:, 0] > 0])), [TO_INT8]),
    "views": (lambda layer, x: result(layer(given(x).flip(1)[:, None]).relu().mT[x[:, 0] > 0]), [TO_INT8]),
    "chain": (lambda layer, x: layer(result(functional.relu6(layer(given(x))))), [TO_INT8, TO_FLOATS]),
    "shared result": (shared, [TO_FLOATS]),
    "other activation": (lambda layer, x: result(layer(given(x)).sigmoid()), [TO_FLOATS]),
    "crossed bounds": (lambda layer, x: result(layer(given(x)).relu().clamp(max=-0.5)), [TO_INT8]),
    "narrow range": (lambda layer, x: rounded(layer(given(x)), 0.02, 1, (-8, 7, torch.int8)), [TO_INT8]),
    "unsigned": (lambda layer, x: rounded(layer(rounded(x, 0.03, 130, UINT8)), 0.02, 9, UINT8), [TO_FLOATS]),
    "dynamic": (lambda layer, x: layer(rounded_dynamically(x)[x[:, 0] > 0]).relu(), [TO_FLOATS]),
    "per token": (per_token, [TO_FLOATS]),
    "by hand": (by_hand, [TO_FLOATS]),
    "quantised by hand": (quantised_by_hand, [TO_INT8]),
    "another order": (dequantised_in_another_order, [TO_FLOATS]),
    "negated": (lambda layer, x: layer(given(x) * -1.0), [IN_FLOATS]),
    "pooled": (pooled, [TO_INT8]),
    "weights only": (lambda layer, x: layer(x), [IN_FLOATS]),
    "scaled along the sum": (scaled_along_the_sum, [IN_FLOATS]),
    "wrapping": (wrapping, [IN_FLOATS]),
    "not constant": (lambda _, x: given(x) @ result(x).T, [IN_FLOATS]),
}


@pytest.mark.parametrize("name", CASES)
def test_recognition(name):
    function, expected = CASES[name]
    x = torch.randn(9, 8)
    model, program, weights = lowered(function, x)
    optimise(program, after=lambda _, program: verify(program))
    assert calls_in(program) == expected
    for rows in (x, x[:1].abs(), -x.abs()):
        wanted = model(rows)
        wanted = list(wanted) if isinstance(wanted, tuple) else [wanted]
        torch.testing.assert_close(interpret(program, [*weights, rows]), wanted)


def test_a_bad_index_raises_even_if_its_row_is_sliced_off():
    x = torch.rand(4, 8)
    _, program, weights = lowered(lambda layer, x: layer(given(x)[x[:, 0].long()][:1]), x)
    optimise(program)
    x[3, 0] = 99
    with pytest.raises(IndexError):
        interpret(program, [*weights, x])


def test_filtered_rows_are_quantised_as_they_are_gathered():
    _, program, _ = lowered(lambda layer, x: result(layer(given(x)[x[:, 0] > 0]).relu()), torch.randn(4, 8))
    use_int8_kernels(program)
    fuse_maps(program)
    text = program_text(program, locations=False)
    assert_expected_inline(
        text,
        """\
func(%x0: i8[8, 8], %x1: f32[8], %x2: i64[8], %x3: f32[8], %x4: f32[s0, 8]):
  %t0: i64[u0], u0 <= s0 = filter(i0 < s0) 0 < %x4[i0, 0]
  %t1: i8[1, u0, 8] = map i8(i32(minimum(maximum(round(%x4[%t0[i0], i1] * 33.33333) + 2, -128), 127)))
  %t2: i8[1, u0, 8] = int8_linear(input=%t1, input_scale=0.03, input_zero=2, weight=%x0, weight_scale=%x1, weight_zero=%x2, bias=%x3, constants=[%x0, %x2, %x1, %x3], inverse_scale=50.0, output_zero=-3, low=-3, high=127, frozen=True)
  %t3: f32[u0, 8] = map (f32(%t2[0, i0, i1]) - -3) * 0.02
  yield %t3
""",  # noqa: E501
    )
