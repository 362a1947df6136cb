"""Every pass of every target does something that no other does, so deleting one fails a test here."""

import functools
import re

import pytest
import torch
import torch.nn.functional as F
from int8.layers import Layer, rounded
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

import latebind
from latebind._export.flatten import UserInput, flatten_program
from latebind._pipeline import plan
from latebind.lowering import passes
from latebind.lowering.targets import CPP, Target
from latebind.lowering.tensor_ir import ir
from latebind.lowering.tensor_ir.interpreter import interpret
from latebind.lowering.tensor_ir.printer import program_text
from support import assert_agrees

TARGETS = {"cpu": CPP, "device": Target(is_gpu=True)}


class Quantised(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = Layer(F.linear, 8, 4)

    def forward(self, x):
        return self.layer(rounded(x, 0.03, 2))


class Narrow(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Buffer(torch.randint(-128, 128, (8, 4), dtype=torch.int8))

    def forward(self, x):
        return F.linear(x, self.weight * 0.01)


def scaled_by_first(x):
    kept = x[x > 0].cumsum(0)
    return (kept[:1] * kept).sum()


def two_counts(x):
    return x[x > 0].cumsum(0), x[x < 0].cumsum(0)


def running_totals(x):
    totals = [torch.zeros(4)]
    for row in x:
        totals.append(totals[-1] + row)
    return torch.stack(totals).sum(0)


def two_experts(x):
    total = torch.zeros(3)
    for number in range(2):
        total = total + (x[(x[:, 0] > 0).long() == number].sin() @ WEIGHT).tanh().cumsum(0).sum(0)
    return total


WEIGHT = torch.arange(12.0).view(4, 3)
HALF_WEIGHT = WEIGHT.bfloat16()
# For each pass: a function of a matrix, and a pattern that the final IR has only if that pass has run.
EFFECTS = {
    "split_long_rows": (lambda x: x.T.contiguous().cumsum(1).amax(1), r"4096"),
    "interleave_experts": (two_experts, r"matmul.*matmul.*tanh.*tanh"),
    "use_int8_kernels": (Quantised(), r"int8_linear"),
    "compute_demanded_rows": (lambda x: F.linear(x, torch.ones(16, 4))[x[:, 0] > 0], r"filter.*matmul"),
    "widen_in_registers": (Narrow(), r"if s0 <= 4.*else.*matmul"),
    "multiply_in_bfloat16": (
        lambda x: x.round().bfloat16() @ HALF_WEIGHT,
        r"bfloat16_matmul",
    ),
    "grow_in_place": (running_totals, r"extend"),
    "read_grown_buffers": (running_totals, r"\A(?!.*f32\[u\d+, 4\] = map)"),
    # The unused indices would be a second reader of `exp`.
    "remove_dead_code": (lambda x: x.exp().cummax(0).values, r"scan[^\n]*exp"),
    "inline_maps": (lambda x: x.sin().cumsum(0), r"scan[^\n]*sin"),
    "merge_maps": (lambda x: (x.sin(), x.cos()), r"map sin[^\n]*, cos"),
    "fuse_filters": (lambda x: x[x > 0].sum(), r"\A(?!.*filter)"),
    "keep_scalars_in_kernels": (lambda x: x.cumsum(0) * (x > 0).sum().item(), r"\A(?!.*\bu0\b)"),
    "move_thresholds": (lambda x: x.sigmoid() > 0.3, r"-0\.847"),
    "short_circuit_filters": (lambda x: ((x.sin() > x.cos()) & (x > 1)).nonzero(), r"sin[^\n]* if \(1 <"),
    "defer_normalisers": (lambda x: (x.T.softmax(1) * x.T).sum(1), r"< inf\)"),
    "resolve_conflicts": (lambda x: x.index_put(((x[:, 0] > 0).long(),), x), r"scatter.*scatter"),
    "hoist_sizes": (two_counts, r"filter.*filter.*scan.*scan"),
    "choose_layouts": (lambda x: x.T @ x, r"\{[^\n]*= view"),
    "fold_epilogues": (lambda x: F.linear(x, torch.ones(5, 4)).relu(), r"matmul[^\n]*epilogue"),
    "pack_operands": (lambda x: (x[:, None] - x).abs().sum(-1), r"f32\[4, \w+\] = map"),
    "guard_hoisted_loads": (scaled_by_first, r"\[0\] if \(0 < u0\)"),
    "shape_reductions": (lambda x: x.sum(), r"8192"),
    "elide_copies": (lambda x: x.cumsum(0), r"\A(?!.*map)"),
    "plan_memory": (lambda x: x.cumsum(0).sum(1), r"free"),
}


ONLY_CPU = {
    "use_int8_kernels",
    "widen_in_registers",
    "multiply_in_bfloat16",
    "grow_in_place",
    "read_grown_buffers",
    "fold_epilogues",
    "pack_operands",
}
ONLY_DEVICE = {"resolve_conflicts", "hoist_sizes", "split_long_rows", "interleave_experts"}
CASES = [
    *(("cpu", name) for name in EFFECTS if name not in ONLY_DEVICE),
    *(("device", name) for name in EFFECTS if name not in ONLY_CPU),
]


def test_every_pass_has_a_case():
    listed = {(key, name) for key in TARGETS for name in passes.passes_in(passes.steps_for(TARGETS[key]))}
    assert listed == {*CASES, ("device", "move_to_readers")}


def test_work_on_the_cpu_moves_into_the_gpu_kernel_that_reads_it():
    with FakeTensorMode(shape_env=ShapeEnv()):
        arguments = torch.empty(6, device="cuda:0"), torch.ones(())
        graph = make_fx(lambda x, scale: torch.ops.aten.mul.Tensor(x, scale * 2))(*arguments)

    def kernels(without):
        program = plan(graph, (), Target(torch.device("cuda:0"), is_gpu=True), without=without)
        return sum(isinstance(op, ir.Kernel) for op in program.body.ops)

    assert (kernels([]), kernels(["move_to_readers"])) == (1, 2)


def test_an_observer_sees_every_stage():
    stages = []
    plan(flattened(two_counts).graph, (), observer=lambda name, _: stages.append(name))
    assert stages[0] == "lowered"
    assert {stage.split("/")[-1] for stage in stages} >= set(passes.passes_in(passes.steps_for(CPP)))


@functools.cache
def flattened(function):
    shapes = ({0: torch.export.Dim("rows")},)
    return flatten_program(latebind.export(function, (torch.randn(5, 4),), dynamic_shapes=shapes))


def optimised(function, target, without=()):
    flat = flattened(function)
    return plan(flat.graph, flat.constant_inputs, TARGETS[target], without=without)


@pytest.mark.parametrize(("target", "name"), CASES)
def test_a_pass_has_its_effect(target, name):
    function, pattern = EFFECTS[name]
    program, inputs = optimised(function, target), flattened(function).inputs

    def run(x):
        return interpret(program, [x if isinstance(each, UserInput) else each.tensor for each in inputs])

    assert_agrees(run, function, [(torch.randn(rows, 4),) for rows in (0, 1, 9)], rtol=1e-4, atol=1e-4)
    text = program_text(program, locations=False)
    assert re.search(pattern, text, re.DOTALL), text

    try:
        text = program_text(optimised(function, target, [name]), locations=False)
    except ValueError:
        assert name == "choose_layouts"  # Later passes cannot run without strides.
    else:
        assert not re.search(pattern, text, re.DOTALL), f"the pattern does not need the pass:\n{text}"
