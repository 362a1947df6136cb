"""A jagged tensor as the segment operators want it: ragged dimension first, and no holes."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from latebind._capture.operators.segments import segment_expand, segment_reduce
from latebind._torch_private.jagged import Jagged, jagged_values
from latebind._torch_private.symbols import Size, read_size


class Rows:
    def __init__(self, tensor: Tensor) -> None:
        self.layout = Jagged.of(tensor)
        self.dim = self.layout.ragged_dim
        stored = jagged_values(tensor).movedim(self.dim - 1, 0)
        self.values, self.offsets = stored, self.layout.offsets.long()
        self._stored_total = stored.shape[0]
        self._sources: Tensor | None = None
        if self.layout.lengths is not None:
            starts = self.offsets[:-1]
            self.offsets = F.pad(self.layout.lengths.long().cumsum(0), (1, 0))
            total = read_size(self.offsets[-1])
            shifts = segment_expand(starts - self.offsets[:-1], self.offsets, total)
            self._sources = torch.arange(total, device=stored.device) + shifts
            self.values = stored.index_select(0, self._sources)

    @property
    def total(self) -> Size:
        return self.values.shape[0]

    def lengths(self) -> Tensor:
        """Shaped to broadcast with the result of `reduce`."""
        return self.as_column(self.offsets[1:] - self.offsets[:-1])

    def positions(self) -> Tensor:
        """Each element's place in its row."""
        return torch.arange(self.total, device=self.offsets.device) - self.spread(self.offsets[:-1])

    def as_column(self, vector: Tensor) -> Tensor:
        return vector.reshape(vector.shape[0], *[1] * (self.values.dim() - 1))

    def reduce(self, values: Tensor, op: str) -> Tensor:
        return segment_reduce(values, self.offsets, op)

    def spread(self, dense: Tensor) -> Tensor:
        torch._check(dense.shape[0] == self.offsets.shape[0] - 1, lambda: "the batch sizes differ")
        return segment_expand(dense, self.offsets, self.total)

    def wrap(self, values: Tensor) -> Tensor:
        """A jagged tensor with these values in place of ours, and 0 in any holes."""
        if self._sources is not None:
            values = values.new_zeros(self._stored_total, *values.shape[1:]).index_put(
                (self._sources,), values
            )
        return self.layout.wrap(values.movedim(0, self.dim - 1))
