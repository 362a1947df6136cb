"""`scan`, `associative_scan` and `map`, as loops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from latebind._control_flow.runtime.structured_operators import rehearse, repeat
from latebind._torch_private.symbols import Size, require, tree_flatten, tree_leaves, tree_map

Function = Callable[..., Any]


def stacked_steps(count: Size, step: Function, initial: Any, roots: Sequence[Any]) -> tuple[Any, Any]:
    """The last carry and the stacked outputs of `carry, output = step(carry, n)`, for `n` below `count`."""
    carried, carry_spec = tree_flatten(initial)
    examples, output_spec = tree_flatten(_outputs_of_any_step(step, initial, roots))
    buffers = [
        x if x is None else torch.zeros(count, *x.shape, dtype=x.dtype, device=x.device) for x in examples
    ]

    def advance(state: Sequence[Any]) -> tuple[Any, Any]:
        n, carried, buffers = state
        torch._check(n >= 0)
        torch._check(n < count)
        carry, output = step(carry_spec.unflatten(carried), n)
        pairs = zip(buffers, tree_leaves(output), strict=True)
        buffers = [x if x is None else x.select_scatter(row, 0, n) for x, row in pairs]
        return (n + 1, tuple(tree_leaves(carry)), tuple(buffers)), n + 1 < count

    _, carried, buffers = repeat(count > 0, advance, (0, tuple(carried), tuple(buffers)), roots)
    return carry_spec.unflatten(carried), output_spec.unflatten(buffers)


def _outputs_of_any_step(step: Function, initial: Any, roots: Sequence[Any]) -> Any:
    """Only their shapes and dtypes can be used. There may be no step, so this one is thrown away."""

    def any_step() -> Any:
        n = torch.empty((), dtype=torch.int64, device="cpu").item()
        torch._check(n >= 0)
        return step(initial, n)[1]

    return rehearse(any_step, roots)[0]


def _length(name: str, xs: Any) -> Size:
    first, *others = (x.shape[0] for x in tree_leaves(xs))
    for other in others:
        require(other == first, f"the tensors of a {name} must have one length")
    return first


def _row(xs: Any, n: Size) -> Any:
    return tree_map(lambda x: x.select(0, n), xs)


def scan(
    combine_fn: Function, init: Any, xs: Any, *, dim: int = 0, reverse: bool = False, length: Any = None
) -> Any:
    leaves = [x for x in tree_leaves(xs) if isinstance(x, Tensor)]
    if not leaves and length is None:
        return init, []
    dim = dim % leaves[0].dim() if leaves else 0
    rows = tree_map(lambda x: x.movedim(dim, 0), xs) if leaves else ()
    count = _length("scan", rows) if leaves else length
    require(length is None or length == count, "the length of a scan must be that of its tensors")

    def step(carry: Any, n: Size) -> Any:
        return combine_fn(carry, _row(rows, count - 1 - n if reverse else n) if leaves else None)

    def in_place(x: Any) -> Any:
        x = x.flip(0) if x is not None and reverse else x
        return x.movedim(0, dim) if x is not None and dim < x.dim() else x

    carry, outputs = stacked_steps(count, step, init, [combine_fn])
    return carry, tree_map(in_place, outputs)


def associative_scan(
    combine_fn: Function, xs: Any, dim: int, reverse: bool = False, combine_mode: str = "pointwise"
) -> Any:
    dim %= tree_leaves(xs)[0].dim()
    rows = tree_map(lambda x: x.movedim(dim, 0).flip(0) if reverse else x.movedim(dim, 0), xs)
    count = _length("scan", rows)

    def step(total: Any, n: Size) -> Any:
        return (combine_fn(total, _row(rows, n + 1)),) * 2

    # The sum of at most one row is that row, or else a stand-in that no step reads.
    first = tree_map(lambda x: x[:1].sum(0).to(x.dtype), rows)
    _, totals = stacked_steps(torch.sym_max(count - 1, 0), step, first, [combine_fn])

    def whole(x: Tensor, rest: Tensor) -> Tensor:
        joined = torch.cat([x[:1], rest])
        torch._check(joined.shape[0] == count)
        return (joined.flip(0) if reverse else joined).movedim(0, dim)

    return tree_map(whole, rows, totals)


def map_(f: Function, xs: Any, *args: Any) -> Any:
    count = _length("map", xs)
    require(count > 0, "Leading dimensions of mapped xs cannot be 0.")
    return stacked_steps(count, lambda _, n: ((), f(_row(xs, n), *args)), (), [f, args])[1]


def _flat_scan(body: Function, init: Sequence[Tensor], xs: Sequence[Tensor], fixed: Sequence[Any]) -> Any:
    def step(carry: Sequence[Tensor], row: Sequence[Tensor]) -> Any:
        results = body(*carry, *row, *fixed)
        return tuple(results[: len(init)]), tuple(results[len(init) :])

    carry, outputs = scan(step, tuple(init), tuple(xs))
    return [*carry, *outputs]


# In a graph from `torch.export`, by the operator's name.
OPERATORS: dict[str, Function] = {
    "associative_scan": lambda body, xs, fixed: associative_scan(
        lambda first, second: tuple(body(*first, *second, *fixed)), tuple(xs), 0
    ),
    "map_impl": lambda body, xs, fixed: map_(lambda row: body(*row, *fixed), tuple(xs)),
    "scan": _flat_scan,
}
REPLACEMENTS: dict[Function | str, Function] = {
    "torch._higher_order_ops.associative_scan.associative_scan": associative_scan,
    "torch._higher_order_ops.map.map": map_,
    "torch._higher_order_ops.scan.scan": scan,
}
