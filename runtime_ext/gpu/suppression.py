"""Non-maximum suppression, a run of boxes at a time: one block settles the run, then all strike with it."""

import torch
import triton.language as tl
from torch import Tensor

from latebind.runtime_ext.gpu.call import Call
from latebind.runtime_ext.gpu.functions import any_of, device_function
from latebind.runtime_ext.gpu.kernel import template
from latebind.runtime_ext.gpu.numbers import to_bits

_RUN, _BLOCK = 512, 64


@device_function
def _corners(boxes: tl.tensor, stride: tl.tensor, mask: tl.tensor) -> tl.tensor:
    left, top = tl.load(boxes, mask, 0), tl.load(boxes + stride, mask, 0)
    return left, top, tl.load(boxes + 2 * stride, mask, 0), tl.load(boxes + 3 * stride, mask, 0)


@device_function
def _overlaps(
    boxes: tl.tensor,
    row_stride: tl.tensor,
    stride: tl.tensor,
    earlier: tl.tensor,
    later: tl.tensor,
    stop: tl.tensor,
    threshold: tl.tensor,
) -> tl.tensor:
    """For [earlier, later] boxes, whether the first would suppress the second."""
    a, b = earlier[:, None], later[None, :]
    left, top, right, bottom = _corners(boxes + a * row_stride, stride, a < stop)
    other_left, other_top, other_right, other_bottom = _corners(boxes + b * row_stride, stride, b < stop)
    width = tl.maximum(tl.minimum(right, other_right) - tl.maximum(left, other_left), 0)
    height = tl.maximum(tl.minimum(bottom, other_bottom) - tl.maximum(top, other_top), 0)
    shared = width * height
    union = (right - left) * (bottom - top) + (other_right - other_left) * (other_bottom - other_top) - shared
    ratio = tl.div_rn(shared, union) if shared.dtype == tl.float32 else shared / union
    return (a < b) & (ratio.to(tl.float64) > threshold.to(tl.int64).to(tl.float64, bitcast=True))


@device_function
def _survivors(
    keep: tl.tensor,
    boxes: tl.tensor,
    row_stride: tl.tensor,
    stride: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    later: tl.tensor,
    stop: tl.tensor,
    threshold: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Which of `later` are still kept, and overlap no kept box in [start, end)."""
    alive = tl.load(keep + later, later < stop, 0) != 0
    for first in range(start, end, BLOCK):
        earlier = first + tl.arange(0, BLOCK).to(tl.int64)
        kept = tl.load(keep + earlier, earlier < end, 0) != 0
        alive &= ~any_of(
            kept[:, None] & _overlaps(boxes, row_stride, stride, earlier, later, stop, threshold)
        )
    return alive


@template(torch.bool, None, block=_BLOCK)
def settle_kernel(
    out: tl.tensor,
    boxes: tl.tensor,
    row_stride: tl.tensor,
    stride: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    threshold: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    for first in range(start, stop, BLOCK):
        own = first + tl.arange(0, BLOCK).to(tl.int64)
        candidates = _survivors(out, boxes, row_stride, stride, start, first, own, stop, threshold, BLOCK)
        overlaps = _overlaps(boxes, row_stride, stride, own, own, stop, threshold)
        # Each round settles at least one more box, and usually a few rounds settle all.
        alive, changing = candidates, tl.full((), True, tl.int1)
        while changing:
            updated = candidates & ~any_of(alive[:, None] & overlaps)
            alive, changing = updated, any_of(updated != alive)
        tl.debug_barrier()
        tl.store(out + own, alive, own < stop)
        tl.debug_barrier()


@template(torch.bool, None, block=_BLOCK)
def strike_kernel(
    out: tl.tensor,
    boxes: tl.tensor,
    row_stride: tl.tensor,
    stride: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    threshold: tl.tensor,
    total: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    own = stop + tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    alive = _survivors(out, boxes, row_stride, stride, start, stop, own, total, threshold, BLOCK)
    tl.store(out + own, alive, own < total)


def suppress(call: Call, out: Tensor, boxes: Tensor, threshold: float) -> None:
    total = len(boxes)
    call.queue.run(Tensor.fill_, out, True)
    for start in range(0, total, _RUN):
        stop = min(start + _RUN, total)
        numbers = (*boxes.stride(), start, stop, to_bits(threshold))
        settle_kernel(boxes.dtype).launch(call, (1, 1, 1), (out, boxes), numbers)
        if stop < total:
            grid = (-(-(total - stop) // _BLOCK), 1, 1)
            strike_kernel(boxes.dtype).launch(call, grid, (out, boxes), (*numbers, total))
