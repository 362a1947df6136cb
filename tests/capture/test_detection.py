"""What detectors do: resize by a ratio of sizes, pool regions at a computed scale, suppress by class."""

import math

import pytest
import torch
import torch.nn.functional as F
import torchvision
from capture.harness import Compiled, check
from torch.utils._sympy.functions import IntTrueDiv

from latebind._options import Options
from latebind._pipeline import compile_aten_graph
from latebind._registration import compile_afresh
from support import assert_agrees


def resized(image):
    height, width = image.shape[-2:]
    scale = min(16 / min(height, width), 24 / max(height, width))
    image = F.interpolate(image, scale_factor=scale, recompute_scale_factor=True)
    padding = [int(math.ceil(size / 8.0) * 8.0) - size for size in image.shape[-2:]]
    return F.pad(image, (0, padding[1], 0, padding[0]))


def images(*sizes):
    return [(torch.rand(1, 1, *size),) for size in sizes]


def test_sizes_from_float_arithmetic_keep_short_formulas():
    compiled = check(lambda x: resized(x).flatten(2), images((9, 11), (30, 12), (13, 12), (20, 41)))
    (result,) = compiled.graphs[0].graph.output_node().args[0]
    assert not result.meta["val"].shape[2].node.expr.has(IntTrueDiv)


def test_a_guard_on_such_a_size_holds_its_whole_formula():
    def by_height(image):
        image = resized(image)
        return image + 1 if image.shape[2] > 16 else image - 1

    compiled = Compiled(by_height)
    for call in images((9, 11), (30, 12), (11, 14), (13, 12)):
        compiled.agrees(*call)
    assert len(compiled.graphs) == 2


def test_filling_the_padded_batch_exactly_does_not_compile_again():
    def batched(image):
        image = F.interpolate(image, scale_factor=1.3, recompute_scale_factor=True)
        height, width = image.shape[2:]
        batch = image.new_zeros(2, 1, *(int(math.ceil(size / 8.0) * 8.0) for size in (height, width)))
        batch[0, :, :height, :width].copy_(image[0])
        return batch

    check(batched, images((9, 11), (9, 13), (13, 10), (13, 13)))


def test_such_a_size_bounds_a_selection_and_trains():
    def selected(image):
        pixels = resized(image).flatten()
        return pixels[pixels > 0.5]

    check(selected, images((9, 11), (30, 12)), grad=True)


def boxes(count):
    corners = torch.rand(count, 2) * 40 - 10
    return torch.cat([corners, corners + torch.rand(count, 2) * 20], 1)


def test_batched_nms_compiles_for_few_boxes_and_for_many():
    def detections(boxes, scores, labels):
        confident = scores > 0
        return torchvision.ops.batched_nms(boxes[confident], scores[confident], labels[confident], 0.3)

    def call(kept):
        scores = torch.rand(1100) + 1
        scores[kept:] = 0
        return boxes(1100), scores, torch.randint(5, (1100,))

    calls = [call(kept) for kept in (40, 0, 1, 1000, 1001)]
    compiled = compile_afresh(detections, Options(fallback="error"), compile_aten_graph)
    assert_agrees(compiled, detections, calls)


@pytest.mark.parametrize("pool", ["roi_align", "roi_pool"])
def test_regions_are_pooled_at_a_scale_from_data(pool):
    def pooled(features, regions, scale):
        return getattr(torchvision.ops, pool)(features, [regions], 2, spatial_scale=scale.item())

    check(pooled, [(torch.rand(1, 3, 8, 9), boxes(5), torch.tensor(scale)) for scale in (0.25, 0.3)])
