"""Convolution and its gradients, as library calls on channels-last volumes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from latebind.lowering.errors import Unsupported
from latebind.lowering.frontend.builder import Builder
from latebind.lowering.frontend.registry import lowers
from latebind.lowering.frontend.tensor_operations import converted, per_dim
from latebind.lowering.rules.matmul import is_frozen
from latebind.lowering.rules.padding import constant_pad
from latebind.lowering.rules.reductions import Axes
from latebind.lowering.tensor_ir import scalar, sizes
from latebind.lowering.tensor_ir.sizes import Size, SizeLike
from latebind.lowering.tensor_ir.values import Value

_CHANNELS_LAST = (0, 2, 3, 4, 1)


@dataclass(frozen=True)
class _Geometry:
    """Each setting has one entry for each spatial dimension."""

    kernel: Sequence[Size]
    stride: Sequence[SizeLike]
    padding: Sequence[SizeLike]
    dilation: Sequence[SizeLike]
    transposed: bool
    output_padding: Sequence[SizeLike]
    groups: SizeLike

    @staticmethod
    def of(weight: Value, *settings: Any) -> _Geometry:
        if not weight.dtype.is_floating_point:
            raise Unsupported("it convolves integers")
        spelled: list[Any] = [per_dim(s, weight.rank - 2) if isinstance(s, Sequence) else s for s in settings]
        return _Geometry(weight.shape[2:], *spelled)

    def result_extent(self, dim: int, extent: Size) -> Size:
        reach = self.dilation[dim] * (self.kernel[dim] - 1) + 1 - 2 * self.padding[dim]
        if self.transposed:
            return sizes.size((extent - 1) * self.stride[dim] + reach + self.output_padding[dim])
        return sizes.floor_div(extent - reach, self.stride[dim]) + 1

    def arguments(self) -> dict[str, Any]:
        def in_three_dims(setting: Sequence[SizeLike], neutral: int) -> tuple[Any, ...]:
            return tuple(map(scalar.lift, [*[neutral] * (3 - len(setting)), *setting]))

        return {
            "stride": in_three_dims(self.stride, 1),
            "padding": in_three_dims(self.padding, 0),
            "dilation": in_three_dims(self.dilation, 1),
            "groups": scalar.lift(self.groups),
        }


def _volume_shape(shape: Sequence[Size]) -> list[Size]:
    return [*shape[:2], *[sizes.ONE] * (5 - len(shape)), *shape[2:]]


def _as_volume(b: Builder, x: Value) -> Value:
    return b.map(_volume_shape(x.shape), b.library_dtype(x.dtype), lambda i: x[(*i[:2], *i[7 - x.rank :])])


def _from_volume(b: Builder, volume: Value, like: Value, shape: Sequence[Size]) -> Value:
    return b.map(shape, like.dtype, lambda i: volume[(*i[:2], *[0] * (5 - len(shape)), *i[2:])])


def _convolve(
    b: Builder, x: Value, weight: Value, bias: Value | None, geometry: _Geometry, shape: Sequence[Size]
) -> Value:
    wide = b.library_dtype(x.dtype)
    return b.call(
        "convolution",
        [b.value(_volume_shape(shape), wide, _CHANNELS_LAST)],
        images=b.dense(_as_volume(b, x), _CHANNELS_LAST),
        weight=_as_volume(b, weight),
        bias=None if bias is None else b.dense(converted(b, bias, wide)),
        **geometry.arguments(),
        transposed=geometry.transposed,
        frozen=all(is_frozen(part) and part.dtype == wide for part in (weight, bias) if part is not None),
    )[0]


@lowers("convolution")
def convolution(b: Builder, x: Value, weight: Value, bias: Value | None, *settings: Any) -> Value:
    geometry = _Geometry.of(weight, *settings)
    if x.dtype != weight.dtype or x.shape[1] == 0:
        raise Unsupported("its input has no channels, or another dtype than its weight")
    channels = [weight.shape[0], sizes.size(weight.shape[1] * geometry.groups)]
    produced, consumed = reversed(channels) if geometry.transposed else channels
    b.check_equal(x.shape[1], consumed, "a convolution got {} channels, but its weight takes {}")
    b.check(scalar.lift(weight.numel) > 0, "the weight of a convolution cannot be empty")
    if bias is not None:
        b.check_equal(bias.numel, produced, "a convolution got a bias of size {} for {} channels")
    shape = [x.shape[0], produced]
    for dim, extent in enumerate(x.shape[2:]):
        result = geometry.result_extent(dim, extent)
        nonempty = (scalar.lift(extent) > 0) | scalar.eq(x.shape[0], 0)
        b.check(nonempty & (scalar.lift(result) > 0), "a size of {} is too small to convolve", extent)
        shape.append(b.extent(result))
    return _from_volume(b, _convolve(b, x, weight, bias, geometry, shape), x, shape)


def _weight_gradient(b: Builder, grad: Value, x: Value, weight: Value, geometry: _Geometry) -> Value:
    (volume,) = b.call(
        "convolution_weight_gradient",
        [b.value(_volume_shape(weight.shape), b.library_dtype(weight.dtype))],
        grad=b.dense(_as_volume(b, grad), _CHANNELS_LAST),
        images=b.dense(_as_volume(b, x), _CHANNELS_LAST),
        **geometry.arguments(),
    )
    return _from_volume(b, volume, weight, weight.shape)


@lowers("convolution_backward")
def convolution_backward(
    b: Builder, grad: Value, x: Value, weight: Value, _bias_shape: Any, *rest: Any
) -> list[Value | None]:
    *settings, wanted = rest
    geometry = _Geometry.of(weight, *settings)
    opposite = replace(geometry, transposed=not geometry.transposed)
    if geometry.transposed:
        # An output padding of a whole stride or more makes the opposite convolution larger than `x`.
        surplus = map(sizes.floor_div, geometry.output_padding[::-1], geometry.stride[::-1])
        padded = constant_pad(b, x, [amount for after in surplus for amount in (0, after)], 0)
        by_weight = _weight_gradient(b, padded, grad, weight, opposite)
    else:
        padded, by_weight = x, _weight_gradient(b, grad, x, weight, geometry)
    by_input = _from_volume(b, _convolve(b, grad, weight, None, opposite, padded.shape), x, x.shape)
    by_bias = Axes.of(grad, [0, *range(2, grad.rank)]).reduce(b, "add", grad.dtype, lambda i: grad[i])
    return [
        part if asked else None for part, asked in zip((by_input, by_weight, by_bias), wanted, strict=True)
    ]
