"""What tracing knows about a size, asked in ways that never add a guard."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import sympy
import torch
from torch._guards import detect_fake_mode
from torch._subclasses.functional_tensor import mb_unwrap_functional_tensor
from torch.fx.experimental import symbolic_shapes
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode as UndecidedGuard
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map

__all__ = ["UndecidedGuard", "tree_flatten", "tree_leaves", "tree_map"]

# An int or a torch.SymInt. PyTorch's own annotations mostly say int and accept both.
Size: TypeAlias = Any


def is_late(*values: object) -> bool:
    """Whether any of these numbers, or any size of these tensors, depends on data."""
    return any(map(_is_late, tree_leaves(values)))


def _is_late(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return not value.is_nested and _is_late(value.shape)
    if isinstance(value, torch.Size):
        return any(map(_is_late, value))
    if isinstance(value, (torch.SymInt, torch.SymFloat, torch.SymBool)) and isinstance(value.node, SymNode):
        return symbolic_shapes.has_free_unbacked_symbols(value)
    return False


def known(condition: Any) -> bool:
    """Whether the condition holds for all data. One about input sizes alone is decided by a guard."""
    if is_late(condition):
        return symbolic_shapes.statically_known_true(condition)
    return bool(condition)


def equal_sizes(first: Sequence[Size], second: Sequence[Size]) -> Any:
    """The condition that these sizes are equal, which makes no guard."""
    return symbolic_shapes.sym_eq(tuple(first), tuple(second))


def are_the_same(first: Sequence[Size], second: Sequence[Size]) -> bool:
    """Whether these sizes are equal in every call."""
    return symbolic_shapes.statically_known_true(equal_sizes(first, second))


def require(condition: Any, message: str, error: type[Exception] = RuntimeError) -> None:
    """Raise when the program runs unless the condition holds."""
    if not is_late(condition):
        if not condition:
            raise error(message)
    elif not known(condition):
        torch.ops.aten._assert_scalar.default(condition, _naming(error, message))


def require_all(conditions: torch.Tensor, message: str, error: type[Exception] = RuntimeError) -> None:
    torch._assert_async(conditions.all(), _naming(error, message))


def _naming(error: type[Exception], message: str) -> str:
    """An assertion has only a message, so that names the type for lowering."""
    return message if error is RuntimeError else f"{error.__name__}: {message}"


def match_sizes(first: Sequence[Size], second: Sequence[Size], message: str) -> None:
    """For operands that do not broadcast. It is checked at run time, and tracing relies on it."""
    for size, other in zip(first, second, strict=True):
        torch._check(size == other, lambda: message)


def read_size(count: torch.Tensor) -> Size:
    """The value of an integer tensor of one element, for use as a size."""
    size = count.item()
    torch._check(size >= 0)
    return size


def new_size() -> Size:
    """For a shape function: a size that the operator decides when it runs."""
    mode: Any = detect_fake_mode()
    size = mode.shape_env.create_unbacked_symint()
    symbolic_shapes._constrain_range_for_size(size)
    return size


def is_max_times_min_of(size: Size, part: Size) -> bool:
    """Whether the size is `max(..., part) * min(..., part)`, as broadcasting with that part makes it."""
    if not (is_late(size) and is_late(part) and isinstance(size.node.expr, sympy.Mul)):
        return False
    factors = size.node.expr.args
    kinds = sorted(type(factor).__name__ for factor in factors)
    return kinds == ["Max", "Min"] and all(part.node.expr in factor.args for factor in factors)


def substitute(
    shape_env: symbolic_shapes.ShapeEnv, expr: Any, choose: Callable[[str, bool], int | None]
) -> Any:
    """Evaluate with `choose(name, is_late)` for each symbol, kept in its range; None keeps the example."""
    values = {}
    for symbol in expr.free_symbols:
        example = shape_env.backed_var_to_val.get(symbol)
        chosen, bounds = choose(symbol.name, example is None), shape_env.var_to_range[symbol]
        values[symbol] = (
            example if chosen is None else max(bounds.lower, min(sympy.Integer(chosen), bounds.upper))
        )
    return expr.xreplace(values)


def sample(size: Size, choose: Callable[[str, bool], int | None]) -> int:
    return size if isinstance(size, int) else int(substitute(size.node.shape_env, size.node.expr, choose))


def estimate(size: Size) -> int:
    """A guess for comparing costs: a late size counts as large as the largest input size."""
    if isinstance(size, int):
        return size
    inputs = [int(value) for value in size.node.shape_env.backed_var_to_val.values() if value.is_Integer]
    return max(0, sample(size, lambda _, is_late: max([4096, *inputs]) if is_late else None))


def count_true(mask: torch.Tensor) -> Size:
    """The size of a selection by this mask: the one that earlier selections got, if there were any."""
    fake: Any = mb_unwrap_functional_tensor(mask)
    return read_size(mask.sum()) if fake.nonzero_memo is None else fake.nonzero_memo
