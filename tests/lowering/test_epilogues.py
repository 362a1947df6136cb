"""Which maps fold into the matmul or convolution before them, and that native code agrees with eager."""

import math

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from torch.export import Dim

import latebind
from latebind._export.flatten import flatten_program
from latebind._pipeline import plan
from latebind.lowering.passes import optimise
from latebind.lowering.tensor_ir import ir
from latebind.lowering.tensor_ir.interpreter import interpret
from latebind.lowering.tensor_ir.printer import program_text
from support import Interpreted, assert_agrees


def optimised(function, *args, grad=False):
    compiled = Interpreted(function, optimise)
    assert_agrees(compiled, function, [args], grad=grad, rtol=1e-5, atol=1e-5)
    return compiled.programs[0]


def steps(program):
    calls = (op for op in ir.all_ops(program.body) if isinstance(op, ir.Call))
    return [" ".join(sorted(call.arguments.get("epilogue", ()))) for call in calls]


def test_a_linear_layer_takes_its_residual_and_activation():
    program = optimised(lambda x, w: F.gelu(F.linear(x, w) + x), torch.randn(2, 3, 4), torch.randn(4, 4))
    assert_expected_inline(
        program_text(program, locations=False).replace(", epilogue", ",\n      epilogue"),
        """\
func(%x0: f32[s0, s1, s2], %x1: f32[s2, s2]):
  %t0: f32[1, s0 * s1, s2] in %x0 = view %x0 from 0
  %t1: f32[1, s2, s2]{s2 * s2, 1, s2} in %x1 = view %x1 from 0
  %t2: f32[1, s0 * s1, s2] in %x0 = view %x0 from 0
  allocate %t3
  %t3: f32[1, s0 * s1, s2] = matmul(left=%t0, right=%t1, bias=None, frozen=False,
      epilogue=[residual=%t2, activation='gelu'])
  %t4: f32[s0, s1, s2] in %t3 = view %t3 from 0
  yield %t4
""",
    )


@pytest.mark.parametrize(
    ("after", "expected"),
    [
        (lambda y, v, r: F.silu(y * v), "activation scale"),
        (lambda y, v, r: (r + (v.exp() + 2 * y)).clamp(max=1), "activation limits residual scale shift"),
        (lambda y, v, r: F.relu6(y), "activation limits"),
        (lambda y, v, r: y.clamp(1, -1), "activation limits"),
        (lambda y, v, r: y.T.relu(), "activation limits"),
        (lambda y, v, r: y.clamp(min=torch.nan), ""),
        (lambda y, v, r: y.clamp(max=-1).clamp(min=1), "activation limits"),
        (lambda y, v, r: F.threshold(y, 0, 0), "activation limits"),
        (lambda y, v, r: torch.where(y > 2, 2, y).relu(), "activation limits"),
        (lambda y, v, r: torch.where(y > 0, y, 0), ""),  # It turns NaN into 0.
        (lambda y, v, r: F.threshold(y, 0, 1), ""),
        (lambda y, v, r: y * v[:, None], ""),  # by row
        (lambda y, v, r: y + r.T, ""),
        (lambda y, v, r: y + y, ""),
        (lambda y, v, r: y[1:].relu(), ""),
        (lambda y, v, r: y.flip(0).relu(), ""),
        (lambda y, v, r: (y, y.relu()), ""),
    ],
)
def test_what_folds(after, expected):
    def function(x, w, v, r):
        return after(x @ w, v, r)

    args = torch.randn(5, 3), torch.randn(3, 5), torch.randn(5), torch.randn(5, 5)
    assert steps(optimised(function, *args)) == [expected]


@pytest.mark.parametrize(
    ("activation", "expected"),
    [
        (lambda y: y * 0.5 * (1.0 + torch.erf(y / math.sqrt(2.0))), "gelu"),
        (lambda y: (torch.erf(0.7071068 * y) + 1) * y / 2, "gelu"),
        (lambda y: 0.5 * y + 0.5 * y * torch.erf(y * 2**-0.5), "gelu"),
        (lambda y: y * torch.erfc(-y / 2**0.5) / 2, "gelu"),
        (lambda y: y.sigmoid() * y, "silu"),
        (lambda y: y / (1 + torch.exp(-y)), "silu"),
        (lambda y: y * 0.5 * (1 + torch.erf(y * 0.707)), None),
        (lambda y: y * torch.sigmoid(1.702 * y), None),
        (lambda y: F.gelu(y, approximate="tanh"), None),
        (lambda y: (y + 1e4 - 1e4) * y.sigmoid(), None),
    ],
)
def test_an_activation_folds_however_it_is_written(activation, expected):
    def function(x, w):
        return activation(x @ w * 2)

    flat = flatten_program(
        latebind.export(function, (torch.ones(5, 3), torch.ones(3, 4)), dynamic_shapes=({0: Dim("n")}, None))
    )
    program = plan(flat.graph, ())
    (call,) = [op for op in program.body.ops if isinstance(op, ir.Call)]
    assert call.arguments.get("epilogue", {}).get("activation") == expected
    calls = [(torch.randn(rows, 3), torch.randn(3, 4)) for rows in (0, 1, 9)]
    assert_agrees(lambda *args: interpret(program, args), function, calls, rtol=1e-5, atol=1e-5)


def test_a_result_that_two_steps_read_is_kept():
    def function(x, first, second):
        gate = x @ first
        return (x @ second) * gate.relu() + gate

    program = optimised(function, torch.randn(1, 3), torch.randn(3, 8), torch.randn(3, 8))
    assert steps(program) == ["", "residual scale"]


def test_a_result_that_the_backward_pass_reads_is_kept():
    program = optimised(lambda x, w: F.gelu(x @ w), torch.randn(5, 3), torch.randn(3, 4), grad=True)
    assert steps(program) == [""]


class ResidualBlock(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.shortcut = (
            torch.nn.Sequential(torch.nn.Conv2d(*settings, bias=False), torch.nn.BatchNorm2d(32))
            for settings in ((3, 32, 3, 2, 1), (32, 32, 3, 1, 1), (3, 32, 1, 2))
        )
        for _, norm in self.children():
            for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
                tensor.data.uniform_(0.5, 1.5)

    def forward(self, x):
        return F.max_pool2d((self.second(self.first(x).relu()) + self.shortcut(x)).relu(), 2)


def test_a_residual_block_leaves_nothing_between_its_convolutions():
    block = ResidualBlock().eval()
    program = optimised(block, torch.randn(2, 3, 8, 10))
    assert sorted(steps(program)) == [
        "activation limits residual scale shift",
        "activation limits scale shift",
        "scale shift",
    ]
    images = [op for op in program.body.ops if isinstance(op, ir.Map) and op.result.rank > 1]
    assert len(images) == 2  # to channels-last, and the pooling

    fast = torch.compile(block, backend="latebind", dynamic=True, options={"freeze": True})
    calls = [(torch.randn(batch, 3, 9 * batch, 14),) for batch in (2, 4)]
    calls[1][0][1, 2, 3, 4], calls[1][0][2, 0, 20, 9] = torch.nan, torch.inf
    assert_agrees(fast, block, calls, rtol=1e-5, atol=1e-5)
