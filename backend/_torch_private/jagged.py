"""Taking a jagged nested tensor apart and putting it together again, differentiably."""

from __future__ import annotations

import dataclasses
from typing import Any, Literal

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import maybe_enable_thunkify
from torch.nested._internal.nested_tensor import NestedTensor

from latebind._torch_private.symbols import Size, read_size

Extreme = Literal["max_seqlen", "min_seqlen"]
_EXTREMES: tuple[Extreme, ...] = ("max_seqlen", "min_seqlen")


def is_jagged(value: object) -> bool:
    return isinstance(value, NestedTensor)


@dataclasses.dataclass(frozen=True)
class Jagged:
    """How a jagged tensor divides its values into rows."""

    offsets: Tensor
    lengths: Tensor | None  # set where the rows leave holes between them
    ragged_dim: int  # of the nested tensor, whose dimension 0 is the batch
    cache: dict[str, Any]

    @staticmethod
    def of(tensor: Any) -> Jagged:
        return Jagged(tensor._offsets, tensor._lengths, tensor._ragged_idx, tensor._metadata_cache)

    def row_lengths(self) -> Tensor:
        return self.offsets[1:] - self.offsets[:-1] if self.lengths is None else self.lengths

    def note_measured(self, extreme: Extreme) -> None:
        """Record that eager caches this length here, which changes the width of later padding.

        The length itself cannot be cached: that would add a component to a tensor being traced.
        """
        self.cache[f"measured_{extreme}"] = True

    def is_measured(self, extreme: Extreme) -> bool:
        return self.cache.get(extreme) is not None or f"measured_{extreme}" in self.cache

    def measure(self, extreme: Extreme) -> Size:
        if (cached := self.cache.get(extreme)) is not None:
            return cached.shape[0]
        self.note_measured(extreme)
        lengths = self.row_lengths()
        length = lengths.max() if extreme == "max_seqlen" else lengths.min()
        return read_size(length.clamp_min(0))  # With nothing to check, one that nothing uses is not computed.

    def wrap(self, values: Tensor) -> Tensor:
        cache = dict(self.cache)
        for extreme in _EXTREMES:
            if self.is_measured(extreme) and cache.get(extreme) is None:
                cache[extreme] = torch.zeros(self.measure(extreme), 0)
        return _Wrap.apply(values, dataclasses.replace(self, cache=cache))


def same_ragged_size(first: Tensor, second: Tensor) -> bool:
    with maybe_enable_thunkify():
        return bool(first.shape[Jagged.of(first).ragged_dim] == second.shape[Jagged.of(second).ragged_dim])


def is_view_of_leaf(tensor: Tensor) -> bool:
    base: Any = tensor._base
    # AOTAutograd gives its stand-in for an input a gradient function that only raises.
    return base is not None and (base.is_leaf or type(base.grad_fn).__name__ == "Error")


def jagged_values(tensor: Tensor) -> Tensor:
    return _Unwrap.apply(tensor)


def stored_values(tensor: Any) -> Tensor:
    """The values themselves, without going through the dispatcher or autograd."""
    return tensor._values


def jagged_from_parts(values: Tensor, rows: Jagged) -> Tensor:
    """Runs no operator, and records nothing for autograd."""
    return NestedTensor(
        values, rows.offsets, lengths=rows.lengths, _ragged_idx=rows.ragged_dim, _metadata_cache=rows.cache
    )


def _nested(values: Tensor, rows: Jagged) -> Tensor:
    # The strides are multiples of the ragged size, which has no node in the graph.
    with maybe_enable_thunkify():
        return NestedTensor(
            values,
            rows.offsets,
            lengths=rows.lengths,
            _ragged_idx=rows.ragged_dim,
            _metadata_cache=rows.cache,
        )


class _Wrap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, rows: Jagged) -> Tensor:
        return _nested(values.detach(), rows)

    @staticmethod
    def backward(ctx: Any, grad: Any) -> tuple[Tensor, None]:
        return grad._values, None


class _Unwrap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Any) -> Tensor:
        ctx.rows = Jagged.of(tensor)
        return tensor._values.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _nested(grad.contiguous(), ctx.rows)
