"""torchvision's `batched_nms`. It has two methods that round differently, so we choose between them alike."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from latebind.lowering.frontend.builder import Builder
from latebind.lowering.frontend.registry import lowers
from latebind.lowering.rules.control import cond, counted_loop
from latebind.lowering.rules.selection import true_positions
from latebind.lowering.rules.sorting import nms, sorted_along
from latebind.lowering.tensor_ir import scalar, sizes
from latebind.lowering.tensor_ir.sizes import Size
from latebind.lowering.tensor_ir.values import Value


@lowers("latebind::batched_nms")
def batched_nms(b: Builder, boxes: Value, scores: Value, groups: Value, threshold: Any) -> Value:
    count, operands = boxes.shape[0], (boxes, scores, groups, threshold)
    b.check_equal(boxes.shape[1], 4, "a box has {} coordinates, not {}")
    b.check_equal(count, scores.shape[0], "batched_nms got {} boxes and {} scores")
    b.check_equal(count, groups.shape[0], "batched_nms got {} boxes and {} categories")
    few = 1000 if boxes.device.type == "cpu" else 25_000
    is_few = sizes.at_most(count, few) or scalar.lift(count) <= few
    return cond(b, is_few, lambda _: [_all_at_once(b, *operands)], lambda _: [_by_group(b, *operands)], ())[0]


def _all_at_once(b: Builder, boxes: Value, scores: Value, groups: Value, threshold: Any) -> Value:
    """Each group moves so far that it meets no other."""
    count, dtype = boxes.shape[0], boxes.dtype

    def largest(_: Any) -> Any:
        return scalar.reduce("maximum", count, lambda n: scalar.reduce("maximum", 4, lambda k: boxes[n, k]))

    step = b.map((), dtype, largest)
    # Stored, so that the product is rounded before it is added.
    offsets = b.copy(b.map([count], dtype, lambda i: scalar.cast(groups[i], dtype) * (step[()] + 1)))
    return nms(b, b.map(boxes.shape, dtype, lambda i: boxes[i] + offsets[i[0]]), scores, threshold)


def _by_group(b: Builder, boxes: Value, scores: Value, groups: Value, threshold: Any) -> Value:
    count = boxes.shape[0]
    names, order = sorted_along(b, groups, 0, False)
    starts = b.filter(count, lambda k: scalar.eq(k, 0) | scalar.ne(names[k], names[scalar.maximum(k - 1, 0)]))
    last = starts.numel - 1

    def step(group: Size, carried: Sequence[Value]) -> list[Value]:
        start = b.define(starts[scalar.lift(group)], lower=0)
        following = starts[scalar.lift(sizes.minimum(group + 1, last))]
        end = scalar.where(scalar.lift(group) < last, following, scalar.lift(count))
        length = b.define(end - start, lower=0, upper=count)
        members = b.map([length], torch.int64, lambda i: order[i[0] + start])
        own_boxes = b.map([length, 4], boxes.dtype, lambda i: boxes[members[i[0]], i[1]])
        kept = nms(b, own_boxes, b.map([length], scores.dtype, lambda i: scores[members[i]]), threshold)
        return [b.scatter(carried[0], kept.shape, lambda i: ([members[kept[i]]], True), unique=True)]

    (is_kept,) = counted_loop(b, starts.numel, [b.full([count], torch.bool, False)], step)
    kept = true_positions(b, is_kept)
    ranking = sorted_along(b, b.map(kept.shape, scores.dtype, lambda i: scores[kept[i]]), 0, True)[1]
    return b.map(kept.shape, torch.int64, lambda i: kept[ranking[i]])
