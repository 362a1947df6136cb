"""The function that says, before each call, whether a compiled frame still applies, and finds its inputs."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from latebind._boundary.whole_graph import overlaps
from latebind._torch_private import frame_inputs, tensor_kinds
from latebind._tracer.interruptions import Refusal
from latebind._whole_frame.effects import refusal
from latebind._whole_frame.paths import Walk

# From a frame's variables to the graph's inputs and the other objects that a call needs, or else to the
# path of what has changed.
Guard = Callable[[Mapping[str, Any]], tuple[list[Any], list[Any]] | str]


@dataclass(frozen=True)
class TensorInput:
    tensor: Tensor
    sizes: Sequence[Any]  # a symbol for each size that varies, and None for the others
    order: tuple[int, ...] | None  # of its dimensions in memory. None if any strides will do.
    is_read: bool  # by the graph. Otherwise the program only asked about it.
    is_written: bool


@dataclass(frozen=True)
class NumberInput:
    key: tuple[int, Any]  # in `Walk.numbers`
    index: int | None  # in a shape
    symbol: Any | None  # of an int
    is_read: bool


def write_guard(
    walk: Walk,
    inputs: Sequence[TensorInput | NumberInput],
    conditions: Collection[Any],
    older: Sequence[Any],
    written: set[int],
) -> Guard:
    """`conditions` are about the inputs' symbols. `written` has the ids of what a call changes."""
    names = [_variable(walk, each) for each in inputs]
    _check_tensors(
        walk, [(name, x) for name, x in zip(names, inputs, strict=True) if isinstance(x, TensorInput)]
    )
    for name, each in zip(names, inputs, strict=True):
        if isinstance(each, NumberInput) and each.symbol is not None:
            walk.lines.append(f"{each.symbol} = {name}")
    for condition in conditions:
        walk.check(frame_inputs.as_python(condition), f"the sizes, for which {condition} held")
    if not written <= walk.objects.keys():
        raise refusal("changes an object that no variable or global leads to")
    read = [name for name, each in zip(names, inputs, strict=True) if each.is_read]
    found = [walk.objects[id(x)].variable if id(x) in walk.objects else walk.constant(x) for x in older]
    lines = [*walk.lines, f"return [{', '.join(read)}], [{', '.join(found)}]"]
    names_used = {**frame_inputs.PYTHON_NAMES, **walk.constants}
    exec(compile("\n    ".join(["def guard(variables):", *lines]), "<latebind guard>", "exec"), names_used)
    return names_used["guard"]


def _variable(walk: Walk, each: TensorInput | NumberInput) -> str:
    if isinstance(each, NumberInput):
        if each.key not in walk.numbers:
            raise refusal("no longer reads a number that it read before", Refusal)
        return walk.numbers[each.key].variable + ("" if each.index is None else f"[{each.index}]")
    if id(each.tensor) in walk.objects:
        return walk.objects[id(each.tensor)].variable
    # It is a literal, or comes from a cache.
    if each.is_written or each.tensor.requires_grad or any(each.sizes):
        raise refusal("uses a tensor that no variable or global leads to", Refusal)
    return walk.constant(each.tensor)


def _check_tensors(walk: Walk, inputs: Sequence[tuple[str, TensorInput]]) -> None:
    found = [(name, x) for name, x in inputs if id(x.tensor) in walk.objects]
    names, tensors = ", ".join(name for name, _ in found), [x.tensor for _, x in found]
    orders = [x.order for _, x in found]
    varying = [[size is not None for size in x.sizes] for _, x in found]
    are_alike = frame_inputs.tensor_check(tensors, varying, [order is not None for order in orders])
    walk.check(f"{walk.constant(are_alike)}({names})", "a tensor's dtype, device, shape, strides or flags")
    walk.check(f"not {walk.constant(tensor_kinds.may_have_tangents)}()", "forward-mode differentiation")
    for (name, each), order in zip(found, orders, strict=True):
        symbols = [f"{size or '_'}" for size in each.sizes]
        if any(each.sizes):
            walk.lines.append(f"[{', '.join(symbols)}] = {name}.shape")
            if order is not None:
                view = name if list(order) == sorted(order) else f"{name}.permute({order})"
                walk.check(f"{view}.is_contiguous()", f"the strides of {walk.objects[id(each.tensor)].path}")
    if written := [n for n, (_, each) in enumerate(found) if each.is_written]:
        if overlaps(tensors, written):
            raise refusal("writes to a tensor that overlaps another")
        walk.check(f"not {walk.constant(overlaps)}([{names}], {written})", "which tensors overlap")
