"""Where a program's tensors are in its model, so that programs from one model can share their state."""

from __future__ import annotations

import collections
import dataclasses
import types
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from latebind._boundary.dense import byte_range, intersect, overlap
from latebind._control_flow.objects import paths
from latebind._control_flow.objects.object_snapshot import ObjectSnapshot

# The first is saved with the program. The second means something only in this process.
_SAVED, _IDENTITY = "latebind_owner", "latebind_owner_id"


@dataclasses.dataclass(frozen=True)
class Ownership:
    """A place is a path from the model, such as `self.cache.keys`."""

    model_class: str
    places: dict[str, list[str]]  # by the name that the program has for a tensor
    # Those that the program changes, or would in eager, without keeping them as state of their own.
    unshareable: list[str]
    identity: int | None = None

    def is_of_same_model(self, other: Ownership) -> bool:
        return self.model_class == other.model_class and len({self.identity, other.identity} - {None}) < 2


def owner_of(model: Callable[..., Any]) -> Any:
    """The module, or the object whose method this is. None for a function."""
    if isinstance(model, types.MethodType):
        return model.__self__
    return model if isinstance(model, torch.nn.Module) else None


def record(
    program: ExportedProgram,
    owner: Any,
    tensors: Mapping[str, Tensor],
    written: Collection[Tensor],
    dropped: Collection[Tensor],
) -> None:
    """`tensors` are by placeholder. The model replaces the `dropped` ones, but the program does not."""
    found = [
        (path.text, x)
        for path, x in paths.walk({"self": owner}, ObjectSnapshot([owner]))
        if isinstance(x, Tensor)
    ]
    places = collections.defaultdict(list)
    for place, tensor in found:
        places[id(tensor)].append(place)
    unshareable = [place for tensor in dropped for place in places[id(tensor)]]
    spans = [(place, tensor, byte_range(tensor)) for place, tensor in found] if written else []
    for tensor in written:
        own = byte_range(tensor)
        others = ((place, x) for place, x, span in spans if x is not tensor and intersect(own, span))
        unshareable += [place for place, other in others if overlap(tensor, other)]
    held = [spec for spec in program.graph_signature.input_specs if spec.target is not None]
    meta = program.graph_module.meta
    meta[_IDENTITY] = id(owner)
    meta["custom"][_SAVED] = {
        "model_class": type(owner).__qualname__,
        "places": {spec.target: places[id(tensors[spec.arg.name])] for spec in held},
        "unshareable": unshareable,
    }


def ownership_of(program: ExportedProgram) -> Ownership | None:
    meta = program.graph_module.meta
    saved = (meta.get("custom") or {}).get(_SAVED)
    return saved and Ownership(**saved, identity=meta.get(_IDENTITY))
