"""One row for each operator. A row's parameters name its operands, which `operands.py` makes.

A row runs in the dtypes that eager accepts for it, and with gradients if eager gives any.
"""

import math

import torch
import torch.nn.functional as F
import torchvision

from latebind._capture.operators import segment_attention, segment_products, segments

aten = torch.ops.aten
z = torch.view_as_complex

ARITHMETIC = [
    lambda x, y: torch.add(x, y),
    lambda x, row: torch.add(x, row, alpha=2),
    lambda x, column: torch.sub(x, column, alpha=3),
    lambda x, y: (3 - x, torch.rsub(x, y), aten.add.Scalar(x, 2), aten.sub.Scalar(x, 2)),
    lambda x, gapped: (x * gapped, aten.mul.Scalar(x, 3)),
    lambda x, divisor: (x / divisor, aten.div.Scalar(x, 4), divisor.reciprocal()),
    lambda x, divisor: (x // divisor, aten.floor_divide.Scalar(x, 3), x.div(divisor, rounding_mode="floor")),
    lambda x, divisor: (
        x.div(divisor, rounding_mode="trunc"),
        aten.div.Scalar_mode(x, 3, rounding_mode=None),
    ),
    lambda x, divisor: (x % divisor, x % 3, torch.remainder(7, divisor)),
    lambda x, divisor: (x.fmod(divisor), x.fmod(3)),
    lambda positive, tied: (positive**tied, 2**tied, positive**2, positive**0.5, positive**1.7),
    lambda extreme: (-extreme, extreme.abs()),
    lambda extreme: (extreme.sign(), extreme.detach().sgn()),
    lambda x: x.angle(),
    lambda extreme: (extreme.floor(), extreme.ceil(), extreme.trunc(), extreme.round()),
    lambda x: (x.round(decimals=1), (x * 20).round(decimals=-1)),
    lambda extreme, other_extreme: (extreme.maximum(other_extreme), extreme.minimum(other_extreme)),
    lambda extreme, other_extreme: (extreme.fmax(other_extreme), extreme.fmin(other_extreme)),
    lambda extreme: (extreme.clamp(1, 2), extreme.clamp_min(1), extreme.clamp_max(1)),
    lambda x, y, row: (x.clamp(y, row), x.clamp_min(y), x.clamp_max(y)),
    lambda x, extreme: (x.copysign(extreme), x.copysign(-1)),
    lambda x, y, fraction: (x.lerp(y, fraction), x.lerp(y, 0.3)),
    lambda x, y, row: x.addcmul(y, row, value=2),
    lambda x, y, divisor: x.addcdiv(y, divisor, value=2),
    lambda x, y: x.hypot(y),
    lambda x, y: x.nextafter(y),
    lambda x, divisor: x.atan2(divisor),
    lambda extreme: (extreme.nan_to_num(), extreme.nan_to_num(1, 2, 3)),
]

LOGIC = [
    lambda extreme, other_extreme: [
        getattr(extreme, op)(other_extreme) for op in ("lt", "le", "gt", "ge", "eq", "ne")
    ],
    lambda extreme: (extreme < 1, extreme <= 1, extreme > 0.5, extreme >= 2.5, extreme == 1, extreme != 0),
    lambda extreme: (extreme.isnan(), extreme.isinf(), extreme.isfinite()),
    lambda x: x.signbit(),
    lambda extreme, tied: (extreme.logical_and(tied), extreme.logical_or(tied), extreme.logical_xor(tied)),
    lambda extreme: extreme.logical_not(),
    lambda x, y: (x & y, x | y, x ^ y, ~x),
    lambda x: [
        op(*pair)
        for op in (torch.bitwise_and, torch.bitwise_or, torch.bitwise_xor)
        for pair in ((x, 3), (3, x))
    ],
    lambda x, tied: (x << tied, x << 5, x >> tied, x >> 1),
    lambda x, tied: [
        op(*pair)
        for op in (torch.bitwise_left_shift, torch.bitwise_right_shift)
        for pair in ((x, tied), (x, 2), (5, tied))
    ],
    lambda mask, x, row: (torch.where(mask, x, row), torch.where(mask, x, 1)),
    lambda mask, x, number: (x.masked_fill(mask, 1), x.masked_fill(mask, number)),
    # Promotion: between tensors, with a 0-d tensor, and with a number.
    lambda x, int32, float32: (x + int32, x * float32, x < int32, x.maximum(float32)),
    lambda x, float64_number: (x * float64_number.detach(), x > float64_number, x * 2.5, x + True),
    lambda extreme: [
        extreme.to(dtype) for dtype in (torch.bool, torch.float16, torch.bfloat16, torch.float64)
    ],
    lambda positive: [positive.to(dtype) for dtype in (torch.uint8, torch.int8, torch.int16, torch.int64)],
    lambda x, row: x.clone().copy_(row.double()),
]

ELEMENTARY = [
    lambda extreme: (extreme.exp(), extreme.exp2(), extreme.expm1()),
    lambda extreme: (extreme.log(), extreme.log2(), extreme.log10(), extreme.log1p()),
    lambda extreme: (extreme.sqrt(), extreme.rsqrt()),
    lambda x: (x.sin(), x.cos(), x.tan()),
    lambda fraction: (fraction.asin(), fraction.acos(), fraction.atan(), fraction.atanh()),
    lambda x, positive: (x.sinh(), x.cosh(), x.asinh(), positive.acosh()),
    lambda extreme: (extreme.tanh(), extreme.sigmoid()),
    lambda extreme: (extreme.erf(), extreme.erfc()),
    lambda positive: positive.lgamma(),
    lambda extreme: extreme.relu(),
    lambda x: (F.leaky_relu(x, 0.2), F.elu(x, 0.7), F.softplus(x, 2, 3), F.threshold(x, 0.5, 2)),
    lambda x: (F.gelu(x), F.gelu(x, approximate="tanh"), F.silu(x), F.mish(x)),
    lambda x: (F.hardtanh(x), F.hardsigmoid(x * 3), F.hardswish(x * 3)),
]

SPECIAL = [
    lambda fraction: ((2 * fraction - 1).erfinv(), torch.special.ndtri(fraction**9)),
    lambda extreme: (extreme.detach().erfinv(), torch.special.ndtri(extreme.detach())),
    lambda positive: (positive.digamma(), (positive.detach() - 6.1).digamma()),
    lambda extreme: (extreme.detach().digamma(), extreme.detach().abs().polygamma(1)),
    lambda x: (x.i0(), torch.special.i1(x), torch.special.i0e(x * 9), torch.special.i1e(x * 9)),
]

REDUCTIONS = [
    lambda x, cube: (x.sum(), x.sum(0), cube.sum((0, 2), keepdim=True), x.sum(1, dtype=torch.float64)),
    lambda x: (x.detach().prod(), x.detach().prod(1)),
    lambda y: (y.mean(), y.mean(0), y.mean(-1, keepdim=True)),
    lambda tied: (tied.any(), tied.any(0), tied.any((0, 1)), tied.all(), tied.all(1), tied.all((0,))),
    lambda tied: (tied.count_nonzero(), tied.count_nonzero((1,))),
    lambda extreme: (extreme.max(), extreme.min()),
    lambda extreme: (extreme.amax(1), extreme.amin(1, keepdim=True), extreme.detach().aminmax(dim=1)),
    lambda extreme: (extreme.max(0), extreme.min(0, keepdim=True)),
    lambda tied: (tied.argmax(), tied.argmin(1)),
    lambda number: (number.sum(0), number.max(0), number.cumsum(0), number.cummax(0), number.sort()),
    lambda x: (x.var(1), x.std(1, correction=0), torch.var_mean(x, 1), torch.std_mean(x, -1, keepdim=True)),
    lambda x: x.detach().var(0),
    lambda x: [torch.linalg.vector_norm(x, order, 1) for order in (0, 1, 2, 3, math.inf, -math.inf)],
    lambda x, wide: (x.softmax(1), wide.softmax(1), x.log_softmax(0)),
    lambda x, mask: aten._safe_softmax(x.masked_fill(~mask, -math.inf), 1),
    lambda x, extreme: (x.logsumexp(0), extreme.detach().logsumexp(1)),
    lambda x: (x.cumsum(0), x.cumsum(1), x.detach().cumprod(1)),
    lambda extreme: (extreme.cummax(0), extreme.cummin(1)),
    lambda x, extreme: (x.detach().logcumsumexp(0), extreme.detach().logcumsumexp(1)),
]

ORDER = [
    lambda distinct, extreme: (distinct.sort(0), extreme.sort(dim=1, descending=True, stable=True)),
    lambda distinct: (distinct.topk(2), distinct.topk(5, largest=False)),
    lambda distinct: distinct.topk(2, 0),
    lambda distinct: distinct.kthvalue(2, 0),
    lambda tied: (tied.median(), tied.nanmedian()),
    lambda extreme: (extreme.median(0), extreme.nanmedian(0, keepdim=True)),
    lambda tied: tied.mode(1),
    lambda tied: (
        tied.detach().unique(return_inverse=True, return_counts=True),
        torch._unique(tied.detach())[0],
    ),
    lambda tied: tied.detach()[:, :2].unique(dim=0, return_inverse=True, return_counts=True),
    lambda tied: tied.detach().unique_consecutive(return_inverse=True, return_counts=True),
    lambda tied: tied.detach()[:, :2].unique_consecutive(True, True, dim=0),
    lambda tied, row: (
        torch.searchsorted(row.sort()[0], tied),
        torch.searchsorted(row.sort()[0], 1, right=True),
    ),
    lambda tied, row: (
        torch.bucketize(tied, row.sort()[0], out_int32=True),
        torch.bucketize(1, row.sort()[0]),
    ),
    lambda extreme, tied, row: (torch.isin(tied, extreme), torch.isin(tied, row, invert=True)),
    lambda tied: (torch.isin(tied, 1), torch.isin(1, tied)),
    lambda tied: (tied.detach().histc(4), tied.detach().histc(3, 0.5, 2)),
    lambda boxes, vector: torchvision.ops.nms(boxes, vector, 0.2),
    lambda boxes, vector: torchvision.ops.batched_nms(boxes, vector, (vector > 0).long(), 0.2),
]

SELECTION = [
    lambda tied: (tied.nonzero(), tied.nonzero_static(size=7)),
    lambda x, mask, keep: (x[mask], x[keep], x.masked_select(mask)),
    lambda x, mask, table, y: x.masked_scatter(mask, torch.cat([y, table])),
    lambda x, ids: x.repeat_interleave(ids, 0),
    lambda ids, vector: (ids.bincount(), ids.bincount(vector.detach(), minlength=7).double()),
    lambda table, ids, picks: (table[ids], table[ids[:, None], -picks], aten._unsafe_index(table, [ids])),
    lambda x, mask, number: x.index_put((mask,), number),
    lambda table, ids, x: (
        table.index_put((ids,), x, accumulate=True),
        aten._unsafe_index_put(table, [ids], x, True),
    ),
    lambda table, ids: table.index_select(0, ids),
    lambda table, picks: (
        F.embedding(picks, table, padding_idx=1),
        F.embedding(picks, table, scale_grad_by_freq=True),
    ),
    lambda table, picks: table.take(picks - 2),
    lambda x, picks: x.gather(1, picks),
    lambda x, y, picks: (
        x.scatter(1, picks[:, :1], y[:, :1]),
        x.scatter(1, picks, 1),
        x.scatter_add(1, picks, y[:, :3]),
    ),
    lambda x, y, picks: (
        x.detach().scatter(1, picks, y.detach(), reduce="add"),
        x.detach().scatter(1, picks, 2, reduce="multiply"),
    ),
    lambda x, y, picks: [
        x.scatter_reduce(1, picks, y[:, :3], how, include_self=False) for how in ("mean", "amax", "amin")
    ],
    lambda table, ids, x: table.index_add(0, ids, x, alpha=2),
    lambda x, y, shuffled: x.index_copy(0, shuffled, y),
    lambda table, ids, x: table.detach().index_reduce(0, ids, x.detach(), "prod"),
    lambda table, ids, number: (table.index_fill(0, ids, 1), table.index_fill(1, ids, number)),
    lambda table, ids, vector: table.put(ids, vector, accumulate=True),
]

VIEWS = [
    lambda y, cube: (
        y.reshape(-1),
        cube.view(-1, 12),
        cube.flatten(0, 1),
        y.clone(),
        y.detach(),
        aten.alias(y),
    ),
    lambda y, cube: (y.t(), cube.transpose(0, 2), cube.permute(1, 2, 0)),
    lambda column, number: (
        column.unsqueeze(0),
        column.squeeze(1),
        column.squeeze((1,)),
        number[None].squeeze(),
    ),
    lambda column: (column.expand(2, -1, 3), column.repeat(2, 2, 3)),
    lambda x: (x[1:], x[-3:, ::2], x[2:50:3], x[:, 1], x.narrow_copy(1, -3, 2)),
    lambda x: x[-1],
    lambda x: (x.split(2, 1), x.split([1, 4], 1), x.unbind(1)),
    lambda x: (x.unsafe_split(2, 1), x.unsafe_split_with_sizes([1, 4], 1)),
    lambda x: (x.flip(0, 1), x.roll(3, 0), x.roll((-7, 1), (1, 0)), x.roll(2)),
    lambda x: x.unfold(0, 2, 3),
    lambda x: (x.diagonal(1), x.tril(1), x.triu(-1)),
    lambda x, column: (x.slice_scatter(column, 1, 2, 3), x.select_scatter(column[:, 0], 1, -1)),
    lambda x: x.diagonal_scatter(x.diagonal() * 2),
    lambda x, y, table: (torch.cat([x, table, y]), torch.cat([x, y] * 3, 1), torch.stack([x, y], 1)),
    lambda x: (
        F.pad(x, (1, -2, 2, 0), value=1),
        F.pad(x[:, None], (2, 1), "reflect"),
        F.pad(x[:, None], (2, -1), "replicate"),
    ),
    lambda strip: F.pad(strip, (1, 2, 3, 0), "reflect"),
    lambda strip: F.pad(strip, (1, 2, 3, 0), "replicate"),
    lambda volumes: (
        F.pad(volumes, (1, 0, 2, 1, 0, 1), "reflect"),
        F.pad(volumes, (1, 0, 2, 1, 0, 1), "replicate"),
    ),
    lambda x: [
        torch.view_copy(x, (-1,)),
        torch.permute_copy(x, (1, 0)),
        torch.expand_copy(x, (2, -1, -1)),
        torch.alias_copy(x),
    ],
    lambda x: [
        torch.slice_copy(x, 1, 2),
        torch.select_copy(x, 1, 2),
        torch.diagonal_copy(x),
        torch.unfold_copy(x, 1, 2, 2),
    ],
    lambda x: [torch.split_copy(x, 2, 1), torch.split_with_sizes_copy(x, [2, 3], 1), torch.unbind_copy(x, 1)],
]

CREATION = [
    lambda x: (torch.zeros(len(x), 2), torch.ones(len(x)), torch.full((2, len(x)), 3, dtype=x.dtype)),
    lambda x: (
        x.new_zeros(len(x)),
        x.new_ones(2, len(x)),
        x.new_full((len(x),), 2),
        x.new_empty(len(x)).fill_(1),
    ),
    lambda x: (torch.zeros_like(x), torch.ones_like(x), torch.full_like(x, 3), torch.empty_like(x).zero_()),
    lambda x, number: (
        torch.empty(len(x), dtype=x.dtype, device=x.device).fill_(number),
        torch.scalar_tensor(2, dtype=x.dtype),
    ),
    lambda x: (torch.arange(len(x)), torch.arange(len(x), -4, -3), torch.arange(0, len(x), 0.75)),
    lambda x: torch.arange(1, len(x), dtype=x.dtype),
    lambda x: (torch.linspace(0, 7, 50, dtype=x.dtype), torch.linspace(0.5, 9, len(x), dtype=x.dtype)),
    lambda count: (
        torch.linspace(count, 9, 4),
        torch.linspace(1, count, 1),
        torch.linspace(count, -count, 7),
    ),
    lambda x: (torch.eye(len(x), dtype=x.dtype), torch.eye(3, len(x))),
    lambda x: x + torch.tensor([1, 2, 3, 4, 5]).to(x.device),
    lambda table, count: (
        table[: count.item() // 2],
        table * count.item(),
        table.numel() * table[count.item()],
    ),
    lambda x, count: (torch._assert_async(count > 0), torch._assert_async(count > 0, "none"), x + 1)[2],
    lambda x, count: torch.cond(count > 0, lambda v: v + v, lambda v: v * v, (x,)),
    lambda x, count: torch.while_loop(lambda n, v: n > 17, lambda n, v: (n - 1, v + v), (count, x.detach())),
]


def _positive_definite(cube):
    return cube @ cube.mT + torch.eye(3)


# The signs of singular vectors and eigenvectors are free.
LINEAR_ALGEBRA = [
    lambda cube: torch.linalg.lu(cube),
    lambda cube: torch.linalg.solve(_positive_definite(cube), cube),
    lambda cube: torch.linalg.cholesky(_positive_definite(cube), upper=True),
    lambda cube: torch.linalg.solve_triangular(_positive_definite(cube), cube, upper=True),
    lambda cube: torch.linalg.qr(cube.mT),
    lambda cube: [x.abs() for x in torch.linalg.eigh(_positive_definite(cube))],
    lambda cube: [x.abs() for x in torch.linalg.svd(cube, full_matrices=False)],
]

PRODUCTS = [
    lambda x, matrix, y: (x @ matrix, x.T @ y),
    lambda cube: cube @ cube.mT,
    lambda x, row, vector: (x @ row, vector @ vector, vector.vdot(vector)),
    lambda x, matrix, channels: (
        torch.addmm(channels, x, matrix),
        torch.addmm(x[:, :4], x, matrix, beta=2, alpha=3),
    ),
    lambda vector, x, row: torch.addmv(vector, x, row, beta=0),
    lambda picks: torch._int_mm(picks.to(torch.int8), picks.new_full((3, 2), -100, dtype=torch.int8)),
    lambda cube, number: (torch.baddbmm(number, cube, cube.mT), torch.addbmm(number, cube, cube.mT)),
]

CONVOLUTION = [
    lambda images, kernel, channels: F.conv2d(images, kernel, channels, padding=1),
    lambda strip, kernel: F.conv2d(strip, kernel[:, :2], None, (2, 3), (1, 0), (1, 2), groups=2),
    lambda images, kernel: F.conv2d(images, kernel[:, :1], groups=4),
    lambda signal, taps, channels: F.conv1d(signal, taps, channels, stride=2, padding=1),
    lambda volumes, kernel: F.conv3d(volumes, kernel[:, :, None], stride=(2, 1, 1)),
    lambda images, kernel, channels: F.conv_transpose2d(
        images, kernel[:, :2], channels, 2, 1, (1, 0), groups=2
    ),
    lambda signal, taps: F.conv_transpose1d(signal, taps, None, 1, 1, output_padding=1, dilation=2),
]

POOLING = [
    lambda images: F.max_pool2d(images, 3, 2, 1, return_indices=True),
    lambda strip: F.max_pool2d(strip, 2, dilation=(2, 1), ceil_mode=True),
    lambda extreme: F.max_pool1d(extreme[:, None], 3, 1, 1, return_indices=True),
    lambda volumes: F.max_pool3d(volumes, 3, 1, 1, return_indices=True),
    lambda images: (F.avg_pool2d(images, 2), F.avg_pool2d(images, 5, 2, 2, divisor_override=3)),
    lambda strip: [F.avg_pool2d(strip, 3, 2, 1, True, counts_padding) for counts_padding in (True, False)],
    lambda volumes: F.avg_pool3d(volumes, 2, 1, 1),
    lambda strip: F.adaptive_avg_pool2d(strip, (3, 4)),
    lambda volumes: F.adaptive_avg_pool3d(volumes, (3, 2, 4)),
    lambda strip: F.adaptive_max_pool2d(strip, (4, 3), return_indices=True),
    lambda volumes: F.adaptive_max_pool3d(volumes, 2, return_indices=True),
]

SAMPLING = [
    lambda strip: [
        F.interpolate(strip, (4, 9), mode=mode) for mode in ("nearest", "nearest-exact", "bilinear")
    ],
    lambda images: F.interpolate(images, (5, 9), mode="bicubic"),
    lambda strip: F.interpolate(strip, (4, 5), mode="bilinear", antialias=True),
    lambda images: F.interpolate(images.detach(), scale_factor=(0.5, 1.5), mode="bicubic", antialias=True),
    lambda images, grid: F.grid_sample(images, grid[..., :2], align_corners=False),
    lambda images, grid: F.grid_sample(images, grid[..., :2], "bilinear", "reflection", True),
    lambda volumes, grid: F.grid_sample(volumes, grid[:, None], "nearest", "border", False),
    lambda kernel, boxes: torchvision.ops.roi_align(
        kernel, F.pad(boxes.detach(), (1, 0), value=2), 2, 0.5, 2
    ),
    lambda kernel, boxes: torchvision.ops.roi_align(
        kernel, F.pad(boxes.detach(), (1, 0)), (2, 1), aligned=True
    ),
    lambda images: F.fold(images.flatten(2)[:, :, :16], (6, 3), 2, (2, 1), (0, 1)),
    # These two have no rule for their gradients.
    lambda table, boxes: (
        torch.ops.torchvision.roi_pool(
            table.detach().view(2, 2, 10, 5), F.pad(boxes.detach(), (1, 0), value=1), 1.5, 3, 2
        ),
        boxes * 2,
    ),
    lambda images, kernel, channels: (
        torchvision.ops.deform_conv2d(
            images.detach(),
            images.detach()[:, :, :4, :5].repeat(1, 6, 1, 1) * 2,
            kernel.detach()[:, :2],
            channels.detach(),
            stride=(2, 1),
            padding=(1, 0),
            mask=images.detach()[:, :, 3:, 1:].repeat(1, 3, 1, 1),
        ),
        images * 2,
    ),
]


def _recur(layer, gates, steps, weights, directions=1):
    parameters = [weights[: gates * 3, part] for part in (slice(5), slice(5, 8), 8, 0)] * directions
    state = weights[: 2 * directions, :3].reshape(directions, 2, 3)
    return layer(
        steps[:3],
        (state, -state) if gates == 4 else state,
        parameters,
        True,
        1,
        0.0,
        True,
        directions == 2,
        False,
    )


LAYERS = [
    lambda x, row: (F.layer_norm(x, (5,), row, row * 2), F.layer_norm(x, x.shape[1:])),
    lambda images, channels: torch.native_group_norm(
        images, channels, -channels, len(images), 4, 42, 2, 1e-5
    )[0],
    lambda images, channels: aten._native_batch_norm_legit_no_training(
        images.detach(), *[channels.detach().abs()] * 4, 0.1, 1e-3
    )[0],
    lambda x, y, table: F.bilinear(x, y[:, :4], table[:12].view(3, 5, 4), table[13, :3]),
    lambda steps, weights: _recur(torch.lstm, 4, steps, weights),
    lambda steps, weights: _recur(torch.gru, 3, steps, weights, directions=2),
    lambda steps, weights: _recur(torch.rnn_tanh, 1, steps, weights),
    lambda steps, weights: _recur(torch.rnn_relu, 1, steps, weights),
    lambda x, ids: (
        F.cross_entropy(x, ids, reduction="sum"),
        F.nll_loss(x, ids, ignore_index=1, reduction="none"),
    ),
]

SEGMENTS = [
    lambda table, ids, offsets, vector: F.embedding_bag(
        ids, table, offsets[:-1], mode="sum", per_sample_weights=vector
    ),
    lambda table, ids, offsets: F.embedding_bag(
        ids, table, offsets, mode="mean", include_last_offset=True, padding_idx=2
    ),
    lambda table, ids, offsets: F.embedding_bag(ids, table, offsets[:-1], mode="max"),
    lambda x, offsets: (
        torch.segment_reduce(x, "mean", offsets=offsets, initial=0),
        torch.segment_reduce(x, "max", lengths=offsets.diff()),
    ),
    lambda x, offsets: [segments.segment_reduce(x, offsets, how) for how in ("sum", "amax")],
    lambda x, matrix, offsets: segments.segment_expand(matrix.T, offsets, len(x)),
    lambda y, table, offsets: (
        segment_products.segment_matmul(y, table.view(4, 10, 5).mT, offsets),
        segment_products.segment_matmul(y[:, :2], table[:8].view(4, 2, 5), offsets),
    ),
    lambda x, gapped, offsets: (
        segment_products.segment_outer_sum(x, gapped, offsets),
        segment_products.segment_outer_sum(x[:, :2], gapped, offsets),
    ),
    lambda steps: (
        F.scaled_dot_product_attention(*[steps.detach().transpose(0, 1)] * 3, is_causal=True) + steps.sum()
    ),
    lambda x, offsets: segments.segment_pad(x, offsets, 9, 1),
    lambda steps, offsets: segment_attention.segment_attention(
        steps, steps.flip(2), -steps, offsets, offsets, 0.5, True
    )[0],
]

COMPLEX = [
    lambda pairs, other_pairs: (
        z(pairs) + z(other_pairs),
        z(pairs).sub(z(other_pairs), alpha=2j),
        1j - z(pairs),
    ),
    lambda pairs, other_pairs: (z(pairs) * z(other_pairs).conj(), z(pairs) / z(other_pairs), z(pairs) ** 2),
    lambda pairs: (
        z(pairs).abs(),
        z(pairs).angle(),
        z(pairs).sgn(),
        z(pairs).exp(),
        z(pairs).log(),
        1 / z(pairs),
    ),
    lambda pairs: (
        z(pairs).real * 2,
        z(pairs).conj().imag * 2,
        z(pairs).conj_physical(),
        torch.view_as_real(-z(pairs)),
    ),
    lambda x, y: (torch.complex(x, y), torch.polar(x.abs(), y), x * 2j, x.to(torch.complex128)),
    lambda pairs, other_pairs: (
        z(pairs) == z(other_pairs),
        z(pairs) != 0,
        z(pairs).isnan(),
        z(pairs).isinf(),
        z(pairs).bool(),
    ),
    lambda pairs, keep: (
        z(pairs).mT[1:],
        z(pairs)[keep],
        torch.cat([z(pairs), pairs[..., 0]]),
        z(pairs).sum(0),
    ),
    lambda pairs: z(pairs).mT @ z(pairs),
    lambda table, vector: torch.fft.rfft(torch.cat([table[0], vector]).detach(), norm="ortho"),
    lambda kernel: (
        torch.fft.fft2(kernel),
        torch.fft.irfftn(torch.fft.rfftn(kernel, dim=(0, 2)), (4, 3), (0, 2)),
    ),
    lambda table, vector: torch.fft.ifft(torch.cat([table[0], vector]) * 1j),
]


def _rearranged(w, ids):
    """Operators that complex tensors take from the real rules. `w` is [5, 4]."""
    w = w.t().unsqueeze(0).squeeze(0).permute(1, 0).expand(2, 5, 4)[1].flip(0).roll(1, 1)
    w = w.index_select(0, ids[:5]).gather(0, ids[:16].view(4, 4)).view(16).unfold(0, 4, 4).tril(1).triu(-2)
    w = w.where(w.real > 0, 2j).masked_fill(w.imag > 1, 1j).index_add(0, ids[:4] // 2, w).cumsum(0)
    w = F.pad(w, (1, 0), value=3).index_put((ids[:1] // 2,), w.mean()).select_scatter(w.mean(1), 1, 0)
    return torch.stack(w.repeat(1, 2).split(5, 1)).diagonal() + w.sum() + torch.full_like(w[0, :2], 1j)


# Capture writes these in other terms, or leaves them to ATen, when a size depends on data.
FIXED_SIZES = [
    lambda x, table: [torch.cdist(x, table[:3], p) for p in (0, 1, 2, 3, math.inf)],
    lambda x: [F.pdist(x, p) for p in (0, 1, 2, 3, math.inf)],
    lambda table, picks: F.ctc_loss(
        table.view(10, 4, 5).log_softmax(2),
        picks[:4] % 4 + 1,
        [10, 7, 1, 0],
        [3, 2, 3, 0],
        zero_infinity=True,
    ),
    lambda kernel: aten._scaled_dot_product_flash_attention_for_cpu(
        kernel, kernel[:, :2].flip(0), -kernel[:, 2:], is_causal=True
    ),
    lambda signal: F.interpolate(signal, scale_factor=2, mode="linear", align_corners=True),
    lambda kernel: F.interpolate(kernel, (2, 5), mode="bicubic", antialias=True),
    lambda kernel, grid: F.grid_sample(kernel, grid[:4, ..., :2], "bicubic", "border", False),
    lambda x: (x.sgn(), torch.fft.rfft(x, dim=0)),
    lambda x, mask: (aten.masked_select(x, mask), x.std(0), torch.var_mean(x, 1), torch.std_mean(x)),
    lambda taps: (F.pad(taps, (2, 1, 3, -1), "reflect"), F.pad(taps, (2, -1), "replicate")),
    lambda matrix, ids: _rearranged(torch.complex(matrix, matrix.flip(0)).detach(), ids),
    # Exported programs and decompositions hold these.
    lambda x, count: (
        aten.sym_constrain_range(count.item(), min=1),
        aten.sym_constrain_range_for_size(count.item()),
        x + 1,
    )[2],
    lambda x: (aten._assert_tensor_metadata(x, dtype=x.dtype), x + 1)[1],
    lambda row: (
        row
        + torch.ops.prims.iota(5, start=1, step=2, dtype=torch.int64, device=row.device, requires_grad=False)
    ),
]

FAMILIES = {
    name.lower(): rows for name, rows in dict(globals()).items() if name.isupper() and isinstance(rows, list)
}
