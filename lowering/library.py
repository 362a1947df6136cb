"""The routines that a target supplies whole, each defined by its reference implementation.

A reference takes the shapes of the results and then the call's arguments, and returns the results.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.grad import conv3d_weight

Shapes = Sequence[Sequence[int]]

ROUTINES: dict[str, Callable[..., Sequence[Tensor]]] = {}


def routine(reference: Callable[..., Sequence[Tensor]]) -> Callable[..., Sequence[Tensor]]:
    ROUTINES[reference.__name__] = reference
    return reference


@routine
def matmul(_: Shapes, left: Tensor, right: Tensor, bias: Tensor | None, frozen: bool) -> list[Tensor]:
    """[B, M, K] by [B, K, N], of any strides. If `frozen`, `right` and `bias` may be packed once."""
    return [left @ right if bias is None else left @ right + bias]


@routine
def sort(shapes: Shapes, rows: Tensor, descending: bool) -> list[Tensor]:
    """The start of each row in stable order, and the positions that those elements had."""
    return [part[:, : shapes[0][1]] for part in rows.sort(dim=1, descending=descending, stable=True)]


@routine
def dense_ranks(_: Shapes, keys: Tensor) -> list[Tensor]:
    """For contiguous int64 keys: how many distinct keys are less than each, and how many there are."""
    distinct, ranks = keys.unique(return_inverse=True)
    return [ranks, torch.tensor(len(distinct))]


@routine
def search(_: Shapes, edges: Tensor, needles: Tensor, right: bool) -> list[Tensor]:
    """Where each needle belongs in its row of sorted, contiguous edges."""
    if edges.dtype == torch.bool:
        edges, needles = edges.int(), needles.int()
    return [torch.searchsorted(edges, needles.contiguous(), right=right)]


@routine
def suppress(_: Shapes, boxes: Tensor, threshold: float) -> list[Tensor]:
    """Which boxes, taken in order, overlap no earlier survivor by more than `threshold`."""
    keep, areas = torch.ones(len(boxes), dtype=torch.bool), (boxes[:, 2:] - boxes[:, :2]).prod(1)
    for i, box in enumerate(boxes):
        if keep[i]:
            sides = torch.minimum(box[2:], boxes[:, 2:]) - torch.maximum(box[:2], boxes[:, :2])
            shared = sides.clamp_min(0).prod(1)
            keep[i + 1 :] &= ~((shared / (areas[i] + areas - shared)).double() > threshold)[i + 1 :]
    return [keep]


BAD_OFFSETS = "the offsets of a jagged tensor must not decrease, and must lie within its values"


@routine
def checked_offsets(_: Shapes, offsets: Tensor, total: int) -> list[Tensor]:
    if offsets[0] < 0 or offsets[-1] > total or (offsets[1:] < offsets[:-1]).any():
        raise RuntimeError(BAD_OFFSETS)
    return [offsets]


@routine
def segment_ids(shapes: Shapes, offsets: Tensor) -> list[Tensor]:
    """The segment of each row, or -1 for a row outside them all."""
    ids = torch.searchsorted(offsets, torch.arange(shapes[0][0]), right=True) - 1
    return [torch.where(ids < len(offsets) - 1, ids, -1)]


def _attention_weights(
    q: Tensor, k: Tensor, q_offsets: Tensor, kv_offsets: Tensor, scale: float, causal: bool
) -> Iterator[tuple[slice, slice, Tensor]]:
    """For each segment with keys: its queries, its keys, and their scores as [heads, queries, keys]."""
    for segment in range(len(q_offsets) - 1):
        queries, keys = (slice(*ends[segment : segment + 2].tolist()) for ends in (q_offsets, kv_offsets))
        scores = torch.einsum("qhd,khd->hqk", q[queries], k[keys]) * scale
        if causal:
            scores = scores.masked_fill(torch.ones(scores.shape[1:], dtype=torch.bool).triu(1), -torch.inf)
        if scores.numel():
            yield queries, keys, scores


@routine
def segment_attention(shapes: Shapes, q: Tensor, k: Tensor, v: Tensor, **how: Any) -> list[Tensor]:
    """Attention within each segment of [rows, heads, width], and each query's log-sum-exp."""
    out, logsumexp = (q.new_zeros(shape) for shape in shapes)
    for queries, keys, scores in _attention_weights(q, k, **how):
        out[queries] = torch.einsum("hqk,khd->qhd", scores.softmax(-1), v[keys])
        logsumexp[queries] = scores.logsumexp(-1).T
    return [out, logsumexp]


@routine
def segment_attention_backward(
    shapes: Shapes, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, logsumexp: Tensor, **how: Any
) -> list[Tensor]:
    grad_q, grad_k, grad_v = (q.new_zeros(shape) for shape in shapes)
    for queries, keys, scores in _attention_weights(q, k, **how):
        weights = (scores - logsumexp[queries].T[..., None]).exp()
        grad_v[keys] = torch.einsum("hqk,qhd->khd", weights, grad[queries])
        grad_weights = torch.einsum("qhd,khd->hqk", grad[queries], v[keys])
        grad_scores = weights * (grad_weights - (grad * out)[queries].sum(-1).T[..., None]) * how["scale"]
        grad_q[queries] = torch.einsum("hqk,khd->qhd", grad_scores, k[keys])
        grad_k[keys] = torch.einsum("hqk,qhd->khd", grad_scores, q[queries])
    return [grad_q, grad_k, grad_v]


def _fitted(volumes: Tensor, extents: Sequence[int]) -> Tensor:
    """Volumes cropped or padded with zeros at their far ends."""
    amounts = [new - old for new, old in zip(extents, volumes.shape[2:], strict=True)]
    return torch.nn.functional.pad(volumes, [side for after in reversed(amounts) for side in (0, after)])


@routine
def convolution(
    shapes: Shapes,
    images: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    transposed: bool,
    frozen: bool,
    **how: Any,
) -> list[Tensor]:
    """Of channels-last [N, C, D, H, W]. The result's shape implies the output padding."""
    if 0 in shapes[0]:
        return [images.new_empty(shapes[0])]
    if not transposed:
        return [torch.conv3d(images, weight, bias, **how)]
    front, top, left = how.pop("padding")
    result = _fitted(torch.conv_transpose3d(images, weight, **how)[..., front:, top:, left:], shapes[0][2:])
    return [result if bias is None else result + bias[:, None, None, None]]


@routine
def convolution_weight_gradient(shapes: Shapes, grad: Tensor, images: Tensor, **how: Any) -> list[Tensor]:
    return [conv3d_weight(images, shapes[0], grad, **how)]


def _transformed(shapes: Shapes, rows: Tensor, scale: float, transform: Callable[[], Tensor]) -> list[Tensor]:
    if len(rows) == 0:  # MKL refuses an empty batch.
        return [rows.new_empty(shapes[0])]
    result = transform() * scale
    return [torch.view_as_real(result) if result.is_complex() else result]


@routine
def fft_complex(shapes: Shapes, rows: Tensor, inverse: bool, scale: float) -> list[Tensor]:
    """Of contiguous [rows, n, 2]. Like the other transforms, it is normalised by `scale` alone."""
    z = torch.complex(*rows.unbind(2))
    return _transformed(
        shapes, rows, scale, lambda: torch.fft.ifft(z, norm="forward") if inverse else torch.fft.fft(z)
    )


@routine
def fft_real_forward(shapes: Shapes, rows: Tensor, scale: float) -> list[Tensor]:
    return _transformed(shapes, rows, scale, lambda: torch.fft.rfft(rows))


@routine
def fft_real_inverse(shapes: Shapes, rows: Tensor, scale: float) -> list[Tensor]:
    z = torch.complex(*rows.unbind(2))
    return _transformed(shapes, rows, scale, lambda: torch.fft.irfft(z, shapes[0][1], norm="forward"))
