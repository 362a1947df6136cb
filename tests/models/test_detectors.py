"""Tiny detectors of torchvision, from an image of any size to its boxes."""

import torch
from capture.harness import Compiled
from models.exported import check_exported
from torch import nn
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.ssd import SSD, SSDHead
from torchvision.ops import MultiScaleRoIAlign

NORMALISED = {"image_mean": [0.5] * 3, "image_std": [0.25] * 3}


class TwoLevels(nn.Module):
    out_channels = 4

    def __init__(self):
        super().__init__()
        self.fine, self.coarse = nn.Conv2d(3, 4, 8, stride=8), nn.Conv2d(4, 4, 3, stride=2, padding=1)

    def forward(self, x):
        fine = self.fine(x).relu()
        return {"fine": fine, "coarse": self.coarse(fine)}


def initialised(detector):
    """So that scores follow the contrast of the image."""
    for layer in detector.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
            nn.init.zeros_(layer.bias)
    return detector.eval()


def images():
    """The last is flat, and gives no detection."""
    settings = [(50, 60, 3.0), (40, 57, 4.0), (36, 36, 0.0)]
    return [([0.5 + contrast * (torch.rand(3, *size) - 0.5)],) for *size, contrast in settings]


def assert_finds_some_and_none(detector, calls):
    counts = [len(detector(*call)[0]["boxes"]) for call in calls]
    assert counts[0] > 0
    assert counts[-1] == 0


def test_faster_rcnn_exports():
    detector = FasterRCNN(
        TwoLevels(),
        min_size=64,
        max_size=96,
        rpn_anchor_generator=AnchorGenerator(((12,), (28,)), ((0.5, 2.0),) * 2),
        rpn_pre_nms_top_n_test=12,
        rpn_score_thresh=0.52,
        box_roi_pool=MultiScaleRoIAlign(["fine", "coarse"], 2, 2, canonical_scale=20),
        box_head=TwoMLPHead(4 * 2 * 2, 8),
        box_predictor=FastRCNNPredictor(8, 3),
        box_score_thresh=0.2,
        **NORMALISED,
    )
    check_exported(initialised(detector), calls := images())
    assert_finds_some_and_none(detector, calls)


@torch.no_grad()
def test_ssd_compiles_as_one_graph():
    anchors = DefaultBoxGenerator([[2], [2]], min_ratio=0.2, max_ratio=0.6)
    head = SSDHead([4, 4], anchors.num_anchors_per_location(), 3)
    detector = initialised(SSD(TwoLevels(), anchors, (48, 48), 3, head=head, score_thresh=0.7, **NORMALISED))
    compiled, calls = Compiled(detector, dynamic=None), images()
    for contrast in (1, 0):
        compiled.agrees([0.5 + contrast * (calls[0][0][0] - 0.5)], tolerance=1e-3)
    assert len(compiled.graphs) == 1
    assert_finds_some_and_none(detector, calls)
