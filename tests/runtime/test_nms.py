"""Non-maximum suppression against torchvision."""

import pytest
import torch
import torchvision
from runtime.harness import FLOATS, Kernels, fenced, view

SOURCE = r"""
#include "latebind/kernels/nms.h"
#define ENTRY(T)                                                                             \
  extern "C" const char* suppress_##T(View<const T, 2>& boxes, f64 threshold, bool* keep) {  \
    RUN(suppress(host, boxes, threshold, keep));                                             \
  }
"""


@pytest.fixture(scope="module")
def kernels() -> Kernels:
    return Kernels(SOURCE, FLOATS)


def check(kernels: Kernels, boxes: torch.Tensor, threshold: float) -> None:
    keep = fenced(torch.zeros(len(boxes), dtype=torch.bool))
    kernels.call("suppress", boxes.dtype, view(boxes), threshold, keep)
    scores = -torch.arange(len(boxes), dtype=boxes.dtype)
    assert torch.equal(keep.nonzero()[:, 0], torchvision.ops.nms(boxes, scores, threshold))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("count", [0, 1, 9, 300, 2500])
@pytest.mark.parametrize("threshold", [-0.1, 0.0, 0.2, 1 / 3, 0.5, 0.7, 1.0])
def test_decides_as_torchvision(kernels: Kernels, dtype: torch.dtype, count: int, threshold: float) -> None:
    torch.manual_seed(count)
    # Whole coordinates make overlaps that equal the threshold, and empty and inverted boxes.
    corner = torch.randint(30, (count, 2), dtype=dtype)
    boxes = torch.cat([corner, corner + torch.randint(-1, 7, (count, 2))], dim=1)
    check(kernels, fenced(boxes), threshold)
    check(kernels, (boxes + torch.rand_like(boxes)).T.contiguous().T, threshold)
    for odd in (torch.nan, torch.inf, -torch.inf):
        boxes[torch.rand_like(boxes) < 0.02] = odd
    check(kernels, boxes, threshold)
