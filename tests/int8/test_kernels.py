"""The native int8 kernels against eager's dequantised arithmetic, over shapes, threads and odd parameters."""

import torch
from int8.layers import INT8, Compiled, Exported, Layer, assert_within_a_step, calls_in, ops
from runtime.harness import fenced
from torch import nn
from torch.export import Dim
from torch.nn.functional import conv1d, conv2d, linear

STEP = 0.03


def on_threads(count, function, *args):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        return function(*args)
    finally:
        torch.set_num_threads(before)


def restored(integers):
    return ops.dequantize_per_tensor(integers, 0.02, -9, *INT8)


def integers_of(x):
    return ops.quantize_per_tensor(x, STEP, 5, *INT8)


def random_bytes(*shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8)


class Each(nn.Module):
    """Gives every layer its share of the channels. Some results stay floats, and the others become int8."""

    def __init__(self, floats, integers):
        super().__init__()
        self.layers, self.floats = nn.ModuleList([*floats, *integers]), len(floats)

    def forward(self, x):
        results = []
        for layer in self.layers:
            own = restored(x)[:, : layer.weight.shape[1] * layer.settings.get("groups", 1)]
            result = layer(own.flatten(2) if layer.function is conv1d else own)
            results.append(
                result.clamp(max=1.5) if len(results) < self.floats else integers_of(result.relu())
            )
        return results


def check(model, results, x):
    for layer, ours, expected in zip(model.layers, results, model(x), strict=True):
        if expected.is_floating_point():
            torch.testing.assert_close(ours, expected, rtol=1e-5, atol=2e-5)
        else:
            is_depthwise = layer.settings.get("groups", 1) > 1 and layer.weight.shape[1] == 1
            assert_within_a_step(ours, expected, share=1e-2 if is_depthwise else 1e-4)


def test_linear_layers():
    def layers():  # XNNPACK takes no weights with a zero point.
        return Layer(linear, 5, 3), Layer(linear, 333, 300, bias=None), Layer(linear, 40, 37, zero=11)

    model = Each(layers(), layers())
    compiled = Exported(model, (random_bytes(4, 300),), ({0: Dim("rows")},))
    assert calls_in(compiled.graph.program) == [("int8_linear", x.dtype) for x in model(random_bytes(1, 300))]
    for rows in (7, 1, 0, 70, 601):
        x = random_bytes(rows, 300)
        for threads in (3, 1, 4):
            check(model, on_threads(threads, compiled, x), x)


def test_convolutions():
    floats = (
        Layer(conv2d, 10, 3, 3, 7, stride=(2, 1), padding=(1, 4), dilation=(2, 1)),
        Layer(conv2d, 9, 4, 2, 2, groups=3),
        Layer(conv2d, 6, 2, 3, 3, padding=2, stride=2, groups=2, zero=-3),
        Layer(conv1d, 40, 12, 5, padding=3, stride=2),
    )
    integers = (
        Layer(conv2d, 24, 12, 3, 2, stride=(1, 3), padding=(4, 1), dilation=(1, 2)),
        Layer(conv2d, 12, 1, 3, 3, padding=1, groups=12),
        Layer(conv2d, 20, 12, 1, 1),
        Layer(conv1d, 3, 1, 10),
        Layer(conv1d, 8, 1, 5, padding=2, groups=4),
    )
    model = Each(floats, integers)
    shapes = ({0: Dim("batch"), 2: Dim("height", min=6), 3: Dim("width", min=4)},)
    compiled = Exported(model, (random_bytes(2, 12, 9, 8),), shapes)
    assert [routine for routine, _ in calls_in(compiled.graph.program)] == ["int8_convolution"] * 9
    for batch, height, width in ((1, 9, 8), (5, 6, 4), (0, 6, 4), (3, 61, 47)):
        x = random_bytes(batch, 12, height, width)
        for threads in (3, 1):
            check(model, on_threads(threads, compiled, x), x)


class Unusual(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.depthwise = Layer(linear, 9, 20), Layer(conv1d, 4, 1, 3, groups=4, bias=1e6)

    def forward(self, x, scales, zeros):
        tokens = ops.dequantize_per_token(x, scales, zeros, *INT8, torch.float32)
        huge = self.depthwise(restored(x).view(-1, 4, 5))  # Its bias overflows int32.
        return self.linear(tokens), ops.quantize_per_tensor(huge, 1e4, 0, *INT8), self.linear(restored(x))


def test_parameters_that_xnnpack_refuses_and_an_input_that_ends_a_page():
    model = Unusual()
    compiled, x = Compiled(model), fenced(random_bytes(70, 20))
    for scale, zero in ((0.01, 4), (0.0, 4), (-0.01, 4), (float("nan"), 4), (0.01, 300)):
        scales, zeros = torch.rand(70, 1) / 50, torch.randint(-128, 128, (70, 1))
        scales[40], zeros[40] = scale, zero
        ours, expected = compiled(x, scales, zeros), model(x, scales, zeros)
        torch.testing.assert_close(ours, expected, rtol=1e-5, atol=2e-5, equal_nan=True)
    assert all(routine.startswith("int8") for routine, _ in calls_in(compiled.graphs[0].program))


def test_two_frozen_models_that_share_only_a_weight():
    first, second = (Each([Layer(linear, 5, 3)], []) for _ in range(2))
    second.layers[0].weight, x = first.layers[0].weight, random_bytes(4, 3)
    for model in (first, second, first):
        check(model, torch.compile(model, backend="latebind", options={"freeze": True})(x), x)
