"""Weights that are stored in int8 or half precision, among them those of torchao's `quantize_`."""

import pytest
import torch
from export.harness import check
from torch.export import Dim
from torchao import quantization as ao
from torchao.quantization.granularity import PerGroup

import latebind
from latebind._export.flatten import Weight, flatten_program
from latebind._pipeline import plan
from latebind.lowering.tensor_ir import ir
from support import assert_agrees

CONFIGS = {
    "int8": ao.Int8WeightOnlyConfig(),
    "int8 dynamic": ao.Int8DynamicActivationInt8WeightConfig(),
    "int4 in groups": ao.IntxWeightOnlyConfig(torch.int4, PerGroup(32)),
}
ROWS = ({0: Dim("rows")},)


class Layers(torch.nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.up, self.down = torch.nn.Linear(64, 96), torch.nn.Linear(96, 7, bias=False)
        self.dtype = kind if isinstance(kind, torch.dtype) else torch.float32
        self.to(self.dtype)
        if kind in CONFIGS:
            ao.quantize_(self, CONFIGS[kind])

    def forward(self, x):
        return self.down(self.up(x.to(self.dtype)).relu())


def calls(*rows):
    return [(torch.randn(count, 64),) for count in rows]


@pytest.mark.parametrize("kind", [*CONFIGS, torch.bfloat16])
@torch.no_grad()
def test_a_package_keeps_them_small_and_agrees_at_any_number_of_rows(kind, tmp_path):
    model = Layers(kind)
    program = latebind.export(model, calls(3)[0], dynamic_shapes=ROWS)
    weights = [each.tensor for each in flatten_program(program).inputs if isinstance(each, Weight)]
    assert max(each.itemsize for each in weights if each.numel() >= 96 * 7) < 4
    run = latebind.load(latebind.package(program, tmp_path / "small.lbp"))
    # A result of one layer may round to the next step of int8 or of bfloat16.
    tolerance = 1e-2 if kind in ("int8 dynamic", torch.bfloat16) else 1e-5
    assert_agrees(run, model, calls(1, 4, 5, 40), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8])
def test_a_product_of_integers_runs_exactly_in_int8_kernels(dtype, tmp_path):
    weight = torch.randint(-128, 128, (2500, 40), dtype=torch.int8)
    weight[:, 0], weight[:, 1] = -128, 127
    rows = torch.randint(-128, 128, (20, 2500)).to(dtype)
    rows[0], rows[1] = torch.iinfo(dtype).max, torch.iinfo(dtype).min
    rows[:2, 0] = 2  # The largest sums are then odd, so that no float32 holds them.

    def model(x):
        return torch._int_mm(x, weight)

    program = latebind.export(model, (rows,), dynamic_shapes=ROWS)
    flat = flatten_program(program)
    ops = ir.all_ops(plan(flat.graph, flat.constant_inputs).body)
    assert {op.routine for op in ops if isinstance(op, ir.Call)} == {"int8_linear"}
    run = latebind.load(latebind.package(program, tmp_path / "integers.lbp"))
    for count in (20, 1):
        assert torch.equal(run(rows[:count]), model(rows[:count]))
    assert run(rows[:0]).shape == (0, 40)


def test_a_saved_program_runs_under_a_branch():
    layers = Layers("int8")

    def model(x):
        weight = layers.up.weight
        return layers(x[x[:, 0] > 0]) if x.sum() > 0 else torch.nn.functional.linear(x, weight)[:, :7]

    check(model, [*calls(3, 1, 9, 2), (torch.ones(6, 64),)], ROWS)


@pytest.mark.parametrize("kind", ["int8", "int4 in groups", torch.float16])
def test_one_row_converts_no_weight_as_a_whole(kind):
    flat = flatten_program(latebind.export(Layers(kind), calls(1)[0]))
    ops = list(ir.all_ops(plan(flat.graph, flat.constant_inputs).body))
    assert max(int(result.numel) for op in ops for result in op.tensors) == 96


def test_a_quantised_tensor_as_a_result_is_refused():
    layers = Layers("int8")
    with pytest.raises(latebind.CaptureError, match="this use of a Int8Tensor"):
        latebind.export(lambda x: (x, layers.up.weight), calls(1)[0])
