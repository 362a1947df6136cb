"""State whose sizes differ between calls, such as the samples that did not fill a frame."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from latebind._control_flow.objects.object_snapshot import ObjectSnapshot
from latebind._export.inputs import Inputs
from latebind._export.state.assignments import Assignment, held_tensors_by_place
from latebind._torch_private.symbols import known


@dataclass(frozen=True)
class _Resized:
    tensor: Tensor
    name: str
    dims: set[int] = field(default_factory=set)


class Resizing:
    """Lasts for all the traces of one export. Each finds the dimensions that the next must leave open."""

    def __init__(self) -> None:
        self._resized: dict[int, _Resized] = {}

    def add_empty_tensors(self, model: ObjectSnapshot) -> None:
        """For a method, which may only read what another method fills."""
        for place, tensor in held_tensors_by_place(model):
            if type(tensor) is Tensor and tensor.layout == torch.strided and 0 in tensor.shape:
                self._add(tensor, str(place.key), {dim for dim, size in enumerate(tensor.shape) if size == 0})

    def make_inputs(self, inputs: Inputs) -> None:
        for each in self._resized.values():
            inputs.add_state(each.tensor, each.name, sorted(each.dims))

    def review(self, assigned: Sequence[Assignment]) -> bool:
        """Looks at what a trace assigned. True if that calls for another trace."""
        is_wider = False
        for each in assigned:
            if each.place is not None and each.old is not None:
                sizes = enumerate(zip(each.memory.like.shape, each.new.shape, strict=True))
                dims = {dim for dim, (old, new) in sizes if not known(old == new)}
                is_wider |= bool(dims) and self._add(each.old, str(each.place.key), dims)
        return is_wider

    def _add(self, tensor: Tensor, name: str, dims: set[int]) -> bool:
        found = self._resized.setdefault(id(tensor), _Resized(tensor, name)).dims
        is_new = not dims <= found
        found |= dims
        return is_new
