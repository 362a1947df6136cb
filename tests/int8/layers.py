"""Quantised layers spelt as PT2E spells them, and ways to compile them."""

import torch
import torch.ao.quantization.fx._decomposed
from torch import nn

import latebind
from latebind._export.flatten import Weight, flatten_program
from latebind._options import Options
from latebind._pipeline import compile_aten_graph
from latebind._registration import compile_afresh
from latebind.lowering.tensor_ir import ir

ops = torch.ops.quantized_decomposed
INT8 = (-128, 127, torch.int8)


def rounded(x, scale, zero, bounds=INT8):
    return ops.dequantize_per_tensor(ops.quantize_per_tensor(x, scale, zero, *bounds), scale, zero, *bounds)


def rounded_dynamically(x):
    scale, zero = ops.choose_qparams.tensor(x, -128, 127, 2**-12, torch.int8)
    integers = ops.quantize_per_tensor.tensor(x, scale, zero, *INT8)
    return ops.dequantize_per_tensor.tensor(integers, scale, zero, *INT8)


class Layer(nn.Module):
    """`function(x, weight, bias)`, with random int8 weights that keep results near 1."""

    def __init__(self, function, *shape, zero=0, bias=1.0, **settings):
        super().__init__()
        self.function, self.settings = function, settings
        self.register_buffer("weight", torch.randint(-128, 128, shape, dtype=torch.int8))
        self.register_buffer("scales", (torch.rand(shape[0]) + 0.5) / (74 * self.weight[0].numel() ** 0.5))
        self.register_buffer("zeros", torch.full(shape[:1], zero))
        self.register_buffer("bias", torch.randn(shape[0]) * bias if bias else None)

    def forward(self, x):
        weight = ops.dequantize_per_channel(self.weight, self.scales, self.zeros, 0, *INT8)
        return self.function(x, weight, self.bias, **self.settings)


class Compiled:
    def __init__(self, model, freeze=True, **options):
        self.graphs = []

        def compiler(*args, **kwargs):
            self.graphs.append(compile_aten_graph(*args, **kwargs))
            return self.graphs[-1]

        self.function = compile_afresh(model, Options(freeze=freeze, fallback="error", **options), compiler)

    def __call__(self, *args):
        with torch.no_grad():
            return self.function(*args)


class Exported:
    """The code that a package would hold, built for this machine alone. It returns a list."""

    def __init__(self, model, args, shapes):
        flat = flatten_program(latebind.export(model, args, dynamic_shapes=shapes))
        self.weights = [each.tensor for each in flat.inputs if isinstance(each, Weight)]
        self.graph = compile_aten_graph(
            flat.graph, Options(fallback="error"), constant_inputs=flat.constant_inputs
        )

    def __call__(self, *args):
        return self.graph([*self.weights, *args])


def calls_in(program):
    """Each library routine, with the dtype that it gives."""
    found = (op for op in ir.all_ops(program.body) if isinstance(op, ir.Call))
    return [(op.routine, op.result.dtype) for op in found]


def assert_within_a_step(ours, expected, share):
    """Sums differ from eager's in their last bits, so a `share` of the integers may round the other way."""
    torch.testing.assert_close(ours, expected, rtol=0, atol=1)
    assert (ours != expected).sum() <= 1 + share * expected.numel()
