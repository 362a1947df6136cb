"""`torch.cond`, `torch.while_loop` and the other operators that take functions, as our own regions."""

from __future__ import annotations

import types
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from latebind._control_flow.merge import branching
from latebind._control_flow.merge.path_state import Cell
from latebind._control_flow.redirection import reentrant
from latebind._control_flow.runtime.variables import read, truth

Function = Callable[..., Any]


class _Closure:
    """The `FunctionState` of an operator that takes functions: whatever those reach."""

    def __init__(self, roots: Sequence[Any], cells: Sequence[Cell] = ()) -> None:
        self._roots, self._cells = [x for x in roots if not isinstance(x, torch.fx.GraphModule)], cells

    def cells(self) -> Sequence[Cell]:
        return self._cells

    def roots(self) -> Sequence[Any]:
        return self._roots

    def variables(self) -> dict[str, Any]:
        return {}

    def ignored(self) -> Collection[int]:
        return ()


def cond(pred: Any, true_fn: Function, false_fn: Function, operands: Sequence[Any] = ()) -> Any:
    with reentrant():
        closure = _Closure([true_fn, false_fn, operands])
        result = branching.branch(
            closure, truth(pred), lambda: true_fn(*operands), lambda: false_fn(*operands)
        )
    return read(result, "the result of torch.cond")


def rehearse(block: Function, roots: Sequence[Any]) -> tuple[Any, bool]:
    with reentrant():
        return branching.rehearse(_Closure(roots), block)


def repeat(condition: Any, step: Function, carried: Sequence[Any], roots: Sequence[Any]) -> tuple[Any, ...]:
    """`step(carried)` gives the next values and whether to go on."""
    state = types.CellType(tuple(carried))

    def advance() -> Any:
        values, again = step(read(state.cell_contents, "what the loop carries"))
        state.cell_contents = tuple(values)
        return truth(again)

    with reentrant():
        if (first := truth(condition)) is not False:
            branching.loop(_Closure(roots, [state]), first, advance)
    return read(state.cell_contents, "what the loop carries")


def while_loop(cond_fn: Function, body_fn: Function, carried_inputs: Any, fixed: Sequence[Any] = ()) -> Any:
    def step(carried: Sequence[Any]) -> tuple[Any, Any]:
        values = body_fn(*carried, *fixed)
        values = values if isinstance(values, tuple | list) else (values,)
        return values, cond_fn(*values, *fixed)

    return repeat(cond_fn(*carried_inputs, *fixed), step, carried_inputs, [cond_fn, body_fn])


def _our_branch(condition: Any, then: Function, otherwise: Function, *operands: Any) -> Any:
    return cond(condition, then, otherwise, operands)


def _our_loop(condition: Any, body: Function, count: int, *operands: Any) -> Any:
    def step(carried: Sequence[Any]) -> tuple[Any, Any]:
        *values, again = body(*carried, *operands[count:])
        return values, again

    return repeat(condition, step, operands[:count], [])


def _with_autocast(device: str, dtype: Any, enabled: bool, cache: Any, body: Function, *args: Any) -> Any:
    with torch.autocast(device, dtype, enabled, cache):
        return body(*args)


# By the operator's name.
OPERATORS: dict[str, Function] = {
    "cond": cond,
    "latebind_branch": _our_branch,
    "latebind_loop": _our_loop,
    "while_loop": while_loop,
    "wrap_with_autocast": _with_autocast,
    "wrap_with_set_grad_enabled": lambda _, body, *args: body(*args),
}
