"""The tensors that a model reads, and then replaces by others for its next call."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from latebind._control_flow.objects.holders import Contents, contents, refill
from latebind._control_flow.objects.object_snapshot import ObjectSnapshot
from latebind._control_flow.values import Missing
from latebind._export.ambient import unpredictable
from latebind._export.state.lineage import is_kept_or_rebuilt
from latebind._torch_private.symbols import is_late
from latebind._tracer.interface import Memory
from latebind._tracer.interruptions import Refusal
from latebind._tracer.recorder import Recorder, is_alike
from latebind.lowering.errors import Location


@dataclass(frozen=True, eq=False)
class Place:
    """An attribute, an item or a variable."""

    holder: Any
    key: Any

    def get(self) -> Any:
        return entries(contents(self.holder)).get(self.key, Missing.UNBOUND)

    def set(self, value: Any) -> None:
        now = contents(self.holder)
        refill(self.holder, Contents(now.keys, list((entries(now) | {self.key: value}).values())))


@dataclass(frozen=True, eq=False)
class Assignment:
    memory: Memory  # an input's
    new: Tensor
    place: Place | None = None  # None for an assignment to `.data`
    old: Tensor | None = None


def entries(held: Contents) -> dict[Any, Any]:
    is_named = isinstance(held.keys, list | tuple) and len(held.keys) == len(held.values)
    return dict(zip(held.keys if is_named else range(len(held.values)), held.values, strict=True))


def held_tensors_by_place(snapshot: ObjectSnapshot) -> Iterator[tuple[Place, Tensor]]:
    """As they were when the snapshot was taken."""
    for key, before in snapshot.before.items():
        for name, value in entries(before).items():
            if isinstance(value, Tensor):
                yield Place(snapshot.reached[key], name), value


def replaced_tensors(recorder: Recorder, model: ObjectSnapshot) -> Iterator[tuple[Place, Tensor, Any]]:
    """Each place that held a tensor and now holds something else, with the old and the new."""
    for key, after in model.changes().items():
        now = entries(after)
        for name, old in entries(model.before[key]).items():
            new = now.get(name, Missing.UNBOUND)
            if (
                isinstance(old, Tensor)
                and new is not old
                and not (recorder.has_met(old) and new is recorder.fake(old))
            ):
                yield Place(model.reached[key], name), old, new


def assignments(
    recorder: Recorder, model: ObjectSnapshot, is_method: bool, location: Location | None
) -> Iterator[Assignment]:
    """What a method stores is state even if it never reads it, since another method may."""
    rebound = dict(recorder.rebound)
    for place, old, new in replaced_tensors(recorder, model):
        if not (recorder.has_met(old) or (is_method and _is_same_kind(old, new))):
            continue
        unpredictable.refuse_if_among([new])
        fake, fits = recorder.fake(old), _is_same_kind(old, new)
        is_state = is_alike(old, new) or (fits and is_late(fake))
        if not is_state and _is_regrown_table(recorder, old, new):
            continue
        if not fits:
            raise Refusal(
                f"cannot export a model that replaces `{place.key}` by a value of another rank or dtype.",
                "Start from an empty tensor of the right rank and dtype, such as `torch.zeros(0, 64)`.",
                location,
            )
        memory = rebound.pop(id(fake))[0] if id(fake) in rebound else recorder.view_of(old).memory
        yield Assignment(memory, new, place, old)
    yield from (Assignment(memory, tensor) for memory, tensor in rebound.values())


def _is_same_kind(old: Tensor, new: Any) -> bool:
    return isinstance(new, Tensor) and (new.dtype, new.dim()) == (old.dtype, old.dim())


def _is_regrown_table(recorder: Recorder, old: Tensor, new: Any) -> bool:
    """Such as position codes that are computed again for a longer input. They remember no input's data."""
    inputs = recorder.inputs.keys() - recorder.held.keys()
    return isinstance(new, Tensor) and is_kept_or_rebuilt(
        recorder.node_of(new), recorder.node_of(old), inputs
    )
