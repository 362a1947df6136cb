"""Makes programs from one model the methods of one package, with their weights and state in common."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from latebind._export.flatten import FlatProgram, State, UserInput, Weight
from latebind._export.state.ownership import Ownership
from latebind._package.loading import RESERVED_NAMES
from latebind.lowering.errors import CompileError

_OWN_MEMORY = "Keep it in one buffer or attribute of the model, whose memory nothing else shares."


def check_name(name: object) -> None:
    if not (isinstance(name, str) and name.isidentifier()) or name.startswith("_") or name in RESERVED_NAMES:
        raise ValueError(
            f"{name!r} cannot name a method. Use an identifier that does not start with '_',"
            f" and is none of {', '.join(RESERVED_NAMES)}"
        )


def joined(
    flats: Mapping[str, FlatProgram], owners: Mapping[str, Ownership | None]
) -> dict[str, FlatProgram]:
    """A tensor that several have is one object in the results, and is state in all if it is in any."""
    if any(isinstance(each, State) for flat in flats.values() for each in flat.inputs):
        _require_one_model(owners)
    places = {
        name: {each.name: owner.places[each.name] if (owner := owners[name]) else [] for each in _held(flat)}
        for name, flat in flats.items()
    }
    first: dict[str, tuple[str, Weight | State]] = {}  # by place; a method that has it as state comes first
    for kind in (State, Weight):
        for name, flat in flats.items():
            for each in _held(flat):
                if isinstance(each, kind):
                    first |= {place: first.get(place, (name, each)) for place in places[name][each.name]}
    _refuse_unshareable(owners, places)
    return {
        name: dataclasses.replace(
            flat,
            inputs=[
                each if isinstance(each, UserInput) else _shared(name, each, places[name][each.name], first)
                for each in flat.inputs
            ],
        )
        for name, flat in flats.items()
    }


def _held(flat: FlatProgram) -> Iterator[Weight | State]:
    return (each for each in flat.inputs if not isinstance(each, UserInput))


def _require_one_model(owners: Mapping[str, Ownership | None]) -> None:
    model = next(filter(None, owners.values()), None)
    for name, owner in owners.items():
        if not (model and owner and owner.is_of_same_model(model)):
            raise CompileError(
                f"latebind cannot package {name!r} with the other programs: they have state, and it was not "
                "exported from the same model.",
                advice="Export each from one object, as in `latebind.export(model.step, args)`.",
            )


def _refuse_unshareable(
    owners: Mapping[str, Ownership | None], places: Mapping[str, Mapping[str, list[str]]]
) -> None:
    for name, owner in owners.items():
        for other, held in places.items():
            used = {place for listed in held.values() for place in listed}
            if owner and other != name and (lost := sorted(used.intersection(owner.unshareable))):
                raise CompileError(
                    f"latebind cannot package these together: {other!r} reads `{lost[0]}`, and would "
                    f"not see the change that {name!r} makes to it.",
                    advice=f"{_OWN_MEMORY} If its size changes, start it empty.",
                )


def _shared(
    method: str, own: Weight | State, places: list[str], first: Mapping[str, tuple[str, Weight | State]]
) -> Weight | State:
    found = [first[place] for place in places]
    if not isinstance(own, State) and not any(isinstance(each, State) for _, each in found):
        return next((Weight(own.name, x.tensor) for _, x in found if _is_equal(own.tensor, x.tensor)), own)
    if len(places) != 1:
        where = f"is at both `{places[0]}` and `{places[1]}`" if places else "is not in the model"
        problem = f"latebind cannot share the state `{own.name}` of {method!r}, which {where}."
        raise CompileError(problem, advice=_OWN_MEMORY)
    ((other, state),) = found
    assert isinstance(state, State)
    own = own if isinstance(own, State) else State(own.name, own.tensor)
    problem = f"latebind cannot share `{places[0]}` between {other!r} and {method!r}"
    if not _is_equal(own.tensor, state.tensor):
        advice = "Export them one after the other, and do not call the model in between."
        raise CompileError(f"{problem}: it had other values when each was exported.", advice=advice)
    if own.varying_dims != state.varying_dims:
        advice = (
            "Start it with size 0 in each dimension that varies, and export methods, such as `model.forward`."
        )
        raise CompileError(f"{problem}: one changes a size that the other takes as fixed.", advice=advice)
    return dataclasses.replace(own, tensor=state.tensor)


def _is_equal(first: Tensor, second: Tensor) -> bool:
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    return first.is_set_to(second) or torch.equal(*(x.flatten().view(torch.uint8) for x in (first, second)))
