"""Models from PT2E and the XNNPACK quantiser, with filtered rows, on every route."""

import functools

import pytest
import torch
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import (
    XNNPACKQuantizer,
    get_symmetric_quantization_config,
)
from int8.layers import Compiled, Exported, calls_in
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import latebind

BATCH = torch.export.Dim("batch", max=64)
SHAPES = ({0: BATCH}, {0: BATCH})


class Classifier(nn.Module):
    """A CNN on the images that a mask keeps, then an MLP."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 8, 3, padding=1)
        self.depthwise = nn.Conv2d(8, 8, 3, padding=1, groups=8)
        self.grouped = nn.Conv2d(8, 16, 3, stride=2, padding=1, groups=2)
        self.hidden, self.head = nn.Linear(64, 32), nn.Linear(32, 10)

    def forward(self, images, keep):
        x = self.stem(images[keep]).relu()
        x = nn.functional.relu6(self.depthwise(x)) + x
        x = nn.functional.max_pool2d(self.grouped(x), 2)
        return self.head(self.hidden(x.flatten(1)).relu())


def example(batch, kept):
    return torch.randn(batch, 3, 8, 8), torch.randperm(batch) < kept


@functools.cache
def quantised(dynamic, per_channel):
    torch.manual_seed(0)
    quantiser = XNNPACKQuantizer()
    quantiser.set_global(get_symmetric_quantization_config(is_per_channel=per_channel, is_dynamic=dynamic))
    program = torch.export.export(Classifier().eval(), example(6, 4), dynamic_shapes=SHAPES)
    observed = prepare_pt2e(program.module(), quantiser)
    observed(*example(32, 32))
    return convert_pt2e(observed)


def assert_agrees(run, model):
    for call in (example(9, 5), example(4, 1), example(40, 33)):
        with torch.no_grad():
            expected = model(*call)
        # One activation that rounds the other way moves a result by about a step of the 255 in its range.
        step = (expected.max() - expected.min()).item() / 255
        torch.testing.assert_close(run(*call), expected, rtol=0, atol=3 * step)
    assert run(*example(5, 0)).shape == (0, 10)


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("dynamic", [False, True])
def test_exported(dynamic, per_channel):
    model = quantised(dynamic, per_channel)
    exported = Exported(model, example(6, 4), SHAPES)
    assert_agrees(lambda *call: exported(*call)[0], model)
    routines = [routine for routine, _ in calls_in(exported.graph.program)]
    # In its dynamic mode the quantiser passes over the first two convolutions.
    skipped = 2 * dynamic
    assert routines == ["convolution"] * skipped + ["int8_convolution"] * (3 - skipped) + ["int8_linear"] * 2
    assert [weight.dtype for weight in exported.weights if weight.dim() > 1].count(torch.float32) == skipped


def test_explain_names_the_int8_calls():
    report = latebind.explain(quantised(False, False), *example(6, 4), options={"freeze": True})
    calls = [item.detail for item in report.kernels if item.name == "int8_linear"]
    assert calls == [f"library routine, giving int8 [1, u0, {width}]" for width in (32, 10)]
    assert not report.fallbacks


def test_not_frozen():
    model = quantised(True, True)
    compiled = Compiled(model, freeze=False)
    assert_agrees(compiled, model)
    assert not any(routine.startswith("int8") for routine, _ in calls_in(compiled.graphs[0].program))


def test_triton(monkeypatch):
    pytest.importorskip("triton.language")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    model = quantised(True, True)
    assert_agrees(Compiled(model, target="triton"), model)
