"""The transforms of `torch.func`, at sizes that are not known yet. The others are built from these two.

Many of PyTorch's batching rules need the value of every size. Where one does, the batch is taken in a loop:
in chunks of a fixed size if that is enough, and otherwise an item at a time.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from latebind._control_flow.redirection import original_of, reentrant
from latebind._control_flow.runtime.scans import stacked_steps
from latebind._control_flow.runtime.structured_operators import rehearse
from latebind._torch_private import functorch
from latebind._torch_private.patches.shapes.late_guards import asking_nothing
from latebind._torch_private.symbols import Size, tree_flatten, tree_leaves, tree_map
from latebind._torch_private.tensor_kinds import open_transforms
from latebind._tracer.interruptions import Refusal

Function = Callable[..., Any]
# The last chunk is filled up, so one of large items is shorter.
_MOST_ITEMS, _MOST_ELEMENTS = 64, 1 << 16


def vmap(
    func: Function, in_dims: Any, out_dims: Any, randomness: str, chunk_size: Any, *args: Any, **kwargs: Any
) -> Any:
    leaves, spec = tree_flatten(args)
    dims = functorch.dims_by_leaf(in_dims, spec) or [None] * len(leaves)
    mapped = {n: x for n, (x, dim) in enumerate(zip(leaves, dims, strict=True)) if dim is not None}
    as_written = functools.partial(_vmap, func, in_dims, out_dims, randomness, None, *args, **kwargs)
    if not mapped or not all(isinstance(x, Tensor) and x.dim() for x in mapped.values()):
        return as_written()
    count, *others = (x.shape[dims[n]] for n, x in mapped.items())
    for other in others:
        torch._check(other == count, lambda: "vmap: the mapped dimensions must have one size")
    # A loop cannot run inside another transform, and would draw other random numbers.
    if open_transforms() or randomness != "error" or _result_if_static(as_written, [func]) is not None:
        return as_written()

    def of_item(*items: Tensor) -> Any:
        given = dict(zip(mapped, items, strict=True))
        return func(*spec.unflatten([given.get(n, x) for n, x in enumerate(leaves)]), **kwargs)

    results, result_spec = tree_flatten(
        _in_a_loop(of_item, [x.movedim(dims[n], 0) for n, x in mapped.items()])
    )
    places = functorch.dims_by_leaf(out_dims, result_spec) or tree_leaves(out_dims)
    pairs = zip(results, places, strict=True)
    return result_spec.unflatten([x[0] if dim is None else x.movedim(0, dim) for x, dim in pairs])


def _vmap(*args: Any, **kwargs: Any) -> Any:
    with original_of(vmap):
        return functorch.vmap_impl(*args, **kwargs)


def _result_if_static(call: Function, roots: Sequence[Any]) -> list[Any] | None:
    """The shapes of the call's results, if it can be traced with no question about a size."""

    def attempt() -> list[Any]:
        with asking_nothing():
            return [x.shape for x in tree_leaves(call()) if isinstance(x, Tensor)]

    try:
        return rehearse(attempt, roots)[0]
    except Exception:
        return None


def _in_a_loop(of_item: Function, batches: Sequence[Tensor]) -> Any:
    count, device = batches[0].shape[0], batches[0].device

    def of_chunk(length: int, number: Size) -> Any:
        places = (torch.arange(length, device=device) + number * length).clamp(max=count - 1)
        return _vmap(of_item, 0, 0, "error", None, *(x[places] for x in batches))

    def any_item() -> Any:
        return of_item(*(x.new_empty(x.shape[1:]) for x in batches))

    if rehearse(any_item, [of_item])[1]:
        raise Refusal(
            "cannot export a function under vmap that changes something outside it, at a dynamic size.",
            "Return the values from the function.",
        )
    shapes = _result_if_static(functools.partial(of_chunk, 2, 0), [of_item])
    sizes = [shape[1:].numel() for shape in (*(shapes or ()), *(x.shape for x in batches))]
    if shapes is None or not all(isinstance(size, int) for size in sizes):
        return stacked_steps(
            count, lambda _, n: ((), of_item(*(x.select(0, n) for x in batches))), (), [of_item]
        )[1]
    length = max(2, min(_MOST_ITEMS, _MOST_ELEMENTS // max(1, *sizes)))
    chunks = stacked_steps(
        (count + length - 1) // length, lambda _, n: ((), of_chunk(length, n)), (), [of_item]
    )[1]
    places = torch.arange(count, device=device)
    return tree_map(lambda x: x.flatten(0, 1)[places], chunks)


def jvp(
    func: Function, primals: Any, tangents: Any, *, argnums: Any, strict: bool = False, has_aux: bool
) -> Any:
    """Forward mode needs the value of every size. But it is the transpose of reverse mode, which does not."""
    chosen = range(len(primals)) if argnums is None else [argnums] if isinstance(argnums, int) else argnums
    places = [n % len(primals) for n in chosen]

    def of_chosen(*values: Any) -> Any:
        given = dict(zip(places, values, strict=True))
        return func(*(given.get(n, x) for n, x in enumerate(primals)))

    with reentrant():
        result, pull_back, *aux = torch.func.vjp(of_chosen, *(primals[n] for n in places), has_aux=has_aux)
        push_forward = torch.func.vjp(pull_back, tree_map(torch.zeros_like, result))[1]
        (tangent,) = push_forward(tuple(tangents))
    return result, tangent, *aux


REPLACEMENTS: dict[Function | str, Function] = {functorch.vmap_impl: vmap, functorch.jvp_impl: jvp}
