"""Converts an int8 spectrum model and a detector for main.cpp, which says how to build and run both."""

import sys
from pathlib import Path

import torch
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import (
    XNNPACKQuantizer,
    get_symmetric_quantization_config,
)
from torch.export import Dim
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchvision.ops import nms

import latebind


class Spectrum(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.linear = torch.nn.Conv1d(1, 3, 10), torch.nn.Linear(645, 1000)

    def forward(self, signals):
        hidden = self.conv(signals[:, None]).flatten(1).relu()
        return torch.fft.rfft(self.linear(hidden)).abs()


class Detections(torch.nn.Module):
    def forward(self, boxes, logits):
        scores, labels = logits.sigmoid().max(dim=1)
        confident = scores > 0.5
        boxes, scores, labels = boxes[confident], scores[confident], labels[confident]
        keep = nms(boxes, scores, 0.5)
        return boxes[keep], scores[keep], labels[keep]


def quantised(model, example, shapes):
    quantiser = XNNPACKQuantizer().set_global(get_symmetric_quantization_config())
    observed = prepare_pt2e(torch.export.export(model, example, dynamic_shapes=shapes).module(), quantiser)
    observed(*example)
    return convert_pt2e(observed)


def models():
    """By name: the model, an example of its arguments, and their dynamic dimensions."""
    torch.manual_seed(0)
    signals, batches = (torch.rand(10, 224) * 2 - 1,), ({0: Dim("batch", min=1, max=10)},)
    anchors = {0: Dim("anchors", max=8400)}
    return {
        "spectrum": (quantised(Spectrum().eval(), signals, batches), signals, batches),
        "detector": (Detections(), (torch.rand(100, 4).cumsum(1), torch.randn(100, 3)), (anchors, anchors)),
    }


def main(folder="models", target="cpu"):
    Path(folder).mkdir(exist_ok=True)
    for name, (model, example, shapes) in models().items():
        program = latebind.export(model, example, dynamic_shapes=shapes)
        latebind.to_executorch(program, Path(folder, f"{name}.pte"), target)


if __name__ == "__main__":
    main(*sys.argv[1:])
