"""Packages a detector's post-processing for run_package.c, which says how to build and run both."""

import sys

import torch
from torch.export import Dim
from torchvision.ops import nms

import latebind


class Detections(torch.nn.Module):
    def forward(self, boxes, logits):
        scores, labels = logits.sigmoid().max(dim=1)
        confident = scores > 0.5
        boxes, scores, labels = boxes[confident], scores[confident], labels[confident]
        if boxes.numel() == 0:
            return {"boxes": boxes, "scores": scores, "labels": labels}
        keep = nms(boxes, scores, 0.5)
        return {"boxes": boxes[keep], "scores": scores[keep], "labels": labels[keep]}


def main(path="detector.lbp"):
    example, anchors = (torch.rand(100, 4).cumsum(1), torch.randn(100, 3)), Dim("anchors")
    program = latebind.export(Detections(), example, dynamic_shapes=({0: anchors}, {0: anchors}))
    print(latebind.package(program, path))


if __name__ == "__main__":
    main(*sys.argv[1:])
