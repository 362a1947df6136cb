"""The library routines. Each takes the call, the results to fill, and its arguments by name."""

from collections.abc import Callable

import torch
import triton.language as tl
from torch import Tensor

from latebind.runtime_ext.gpu import searching, suppression
from latebind.runtime_ext.gpu.call import Call
from latebind.runtime_ext.gpu.dense_attention import attention, attention_backward
from latebind.runtime_ext.gpu.jagged_attention import (
    attention_kernels,
    segment_attention,
    segment_attention_backward,
)
from latebind.runtime_ext.gpu.kernel import Kernel, Template, template
from latebind.runtime_ext.gpu.numbers import to_bits
from latebind.runtime_ext.gpu.searching import checked_offsets, search, segment_ids
from latebind.runtime_ext.gpu.suppression import suppress

__all__ = [
    "attention",
    "attention_backward",
    "checked_offsets",
    "convolution",
    "convolution_weight_gradient",
    "fft_complex",
    "fft_real_forward",
    "fft_real_inverse",
    "kernels_of",
    "matmul",
    "search",
    "segment_attention",
    "segment_attention_backward",
    "segment_ids",
    "sort",
    "suppress",
]

aten = torch.ops.aten
Triple = tuple[int, ...]


def matmul(call: Call, out: Tensor, left: Tensor, right: Tensor, bias: Tensor | None, frozen: bool) -> None:
    if out.numel():
        call.queue.run(_multiply, out, left, right, bias)


def _multiply(out: Tensor, left: Tensor, right: Tensor, bias: Tensor | None) -> None:
    if bias is None:
        torch.bmm(left, right, out=out)
    elif len(out) == 1:  # Only this form adds the bias in the same kernel.
        torch.addmm(bias, left[0], right[0], out=out[0])
    else:
        torch.baddbmm(bias, left, right, out=out)


def sort(call: Call, values: Tensor, positions: Tensor, rows: Tensor, descending: bool) -> None:
    if values.numel():
        call.queue.run(_sort, values, positions, rows, descending)


def _sort(values: Tensor, positions: Tensor, rows: Tensor, descending: bool) -> None:
    if rows.dtype == torch.bool:
        values, rows = values.view(torch.uint8), rows.view(torch.uint8)
    if values.shape == rows.shape:
        torch.sort(rows, dim=1, descending=descending, stable=True, out=(values, positions))
        return
    if rows.is_cuda:  # As in eager, it may order equal elements otherwise.
        torch.topk(rows, values.shape[1], largest=descending, out=(values, positions))
        return
    whole = torch.sort(rows, dim=1, descending=descending, stable=True)
    for start, part in zip((values, positions), whole, strict=True):
        start.copy_(part[:, : values.shape[1]])


# Convolution, of [N, C, D, H, W]


def convolution(
    call: Call,
    out: Tensor,
    images: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Triple,
    padding: Triple,
    dilation: Triple,
    groups: int,
    transposed: bool,
    frozen: bool,
) -> None:
    if out.numel():
        function = _convolve_transposed if transposed else _convolve
        call.queue.run(function, out, images, weight, bias, stride, padding, dilation, groups)


def _planar(volumes: tuple[Tensor, ...], *settings: Triple) -> tuple[list[Tensor], list[Triple]]:
    """Without the depth where nothing has one, since the libraries' two-dimensional kernels are faster."""
    if all(volume.shape[2] == 1 for volume in volumes) and settings[1][0] == 0:
        return [volume[:, :, 0] for volume in volumes], [setting[1:] for setting in settings]
    return list(volumes), list(settings)


def _convolve(out: Tensor, images: Tensor, weight: Tensor, bias: Tensor | None, *how: Triple) -> None:
    (out, images, weight), settings = _planar((out, images, weight), *how[:3])
    out.copy_(aten.convolution(images, weight, bias, *settings, False, [0] * len(settings[0]), how[3]))


def _convolve_transposed(
    out: Tensor, images: Tensor, weight: Tensor, bias: Tensor | None, *how: Triple
) -> None:
    """The result may end before or after the whole transposed convolution does."""
    (out, images, weight), (stride, padding, dilation) = _planar((out, images, weight), *how[:3])
    nothing = [0] * len(stride)
    whole = aten.convolution(images, weight, bias, stride, nothing, dilation, True, nothing, how[3])
    spans = (slice(start, start + size) for start, size in zip(padding, out.shape[2:], strict=True))
    part = whole[(..., *spans)]
    if part.shape != out.shape:
        if bias is None:
            out.zero_()
        else:
            out.copy_(bias.view(-1, *[1] * len(stride)))
    out[tuple(map(slice, part.shape))].copy_(part)


def convolution_weight_gradient(
    call: Call,
    out: Tensor,
    grad: Tensor,
    images: Tensor,
    stride: Triple,
    padding: Triple,
    dilation: Triple,
    groups: int,
) -> None:
    if grad.numel():
        call.queue.run(_weight_gradient, out, grad, images, stride, padding, dilation, groups)
    else:
        call.queue.run(Tensor.zero_, out)


def _weight_gradient(out: Tensor, grad: Tensor, images: Tensor, *how: Triple) -> None:
    (out, grad, images), settings = _planar((out, grad, images), *how[:3])
    rest = False, [0] * len(settings[0]), how[3], [False, True, False]
    out.copy_(aten.convolution_backward(grad, images, out, None, *settings, *rest)[1])


# Fourier transforms, of contiguous rows


@template(None, block=1024)
def _scale_kernel(out: tl.tensor, total: tl.tensor, scale_bits: tl.tensor, BLOCK: tl.constexpr) -> None:
    lanes = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    scale = scale_bits.to(tl.int64).to(tl.float64, bitcast=True).to(out.dtype.element_ty)
    tl.store(out + lanes, tl.load(out + lanes, lanes < total) * scale, lanes < total)


def _transform(call: Call, function: Callable[..., None], out: Tensor, rows: Tensor, scale: float) -> None:
    if out.numel():
        call.queue.run(function, out, rows)
        if scale != 1:
            _scale_kernel(rows.dtype)(call, out.numel(), (out,), (out.numel(), to_bits(scale)))


def _as_complex(pairs: Tensor) -> Tensor:
    return torch.view_as_complex(pairs.clone() if pairs.storage_offset() % 2 else pairs)


def _forward(out: Tensor, rows: Tensor) -> None:
    out.copy_(torch.view_as_real(aten._fft_c2c(_as_complex(rows), [1], 0, True)))


def _inverse(out: Tensor, rows: Tensor) -> None:
    out.copy_(torch.view_as_real(aten._fft_c2c(_as_complex(rows), [1], 0, False)))


def _real_forward(out: Tensor, rows: Tensor) -> None:
    out.copy_(torch.view_as_real(aten._fft_r2c(rows, [1], 0, True)))


def _real_inverse(out: Tensor, rows: Tensor) -> None:
    out.copy_(aten._fft_c2r(_as_complex(rows), [1], 0, out.shape[1]))


def fft_complex(call: Call, out: Tensor, rows: Tensor, inverse: bool, scale: float) -> None:
    _transform(call, _inverse if inverse else _forward, out, rows, scale)


def fft_real_forward(call: Call, out: Tensor, rows: Tensor, scale: float) -> None:
    _transform(call, _real_forward, out, rows, scale)


def fft_real_inverse(call: Call, out: Tensor, rows: Tensor, scale: float) -> None:
    _transform(call, _real_inverse, out, rows, scale)


_KERNELS: dict[str, tuple[Template, ...]] = {
    "search": (searching.search_kernel,),
    "segment_ids": (searching.segment_ids_kernel,),
    "checked_offsets": (searching.checked_offsets_kernel,),
    "suppress": (suppression.settle_kernel, suppression.strike_kernel),
    **dict.fromkeys(("fft_complex", "fft_real_forward", "fft_real_inverse"), (_scale_kernel,)),
}


def kernels_of(routine: str, dtype: torch.dtype, widths: tuple[int, int] | None = None) -> list[Kernel]:
    """The kernels that a routine may launch when its first argument has this dtype."""
    if widths is not None:
        return attention_kernels(dtype, widths, is_backward=routine.endswith("backward"))
    return [kernel_for(dtype) for kernel_for in _KERNELS.get(routine, ())]
