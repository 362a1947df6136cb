"""The operators that exported programs hold beside ATen's. Importing this lets such programs load."""

from __future__ import annotations

import builtins
import functools
from typing import Any

import torch
from torch import Tensor

from latebind._capture.operators import (  # noqa: F401 (registers them)
    attention,
    recurrent,
    segment_attention,
    segment_products,
    segments,
)
from latebind._torch_private.jagged import Jagged, jagged_values
from latebind._torch_private.region_operator import RegionOperator


def _branch(condition: bool, then: Any, otherwise: Any, *operands: Any) -> tuple[Tensor, ...]:
    """Unlike `cond`, a branch may return its operands, and the two may return different sizes."""
    return (then if condition else otherwise)(*operands)


def _loop(condition: bool, body: Any, count: int, *operands: Any) -> tuple[Tensor, ...]:
    """Carries the first `count` operands, whose sizes may change. The body returns them and the condition."""
    carried = list(operands[:count])
    while condition:
        *carried, condition = body(*carried, *operands[count:])
    return tuple(carried)


def _jagged_parts(tensor: Tensor, ragged_dim: int, has_lengths: bool) -> list[Tensor]:
    rows = Jagged.of(tensor) if tensor.layout == torch.jagged else None
    if rows is None or rows.ragged_dim != ragged_dim or (rows.lengths is not None and not has_lengths):
        raise RuntimeError(f"expected a jagged tensor laid out like the example, ragged in dim {ragged_dim}")
    return [jagged_values(tensor), rows.offsets, *([rows.row_lengths()] if has_lengths else [])]


def _jagged(
    values: Tensor,
    offsets: Tensor,
    lengths: Tensor | None,
    ragged_dim: int,
    shortest: int | None,
    longest: int | None,
) -> Tensor:
    return torch.nested.nested_tensor_from_jagged(values, offsets, lengths, ragged_dim, shortest, longest)


def _require(condition: bool, message: str) -> None:
    """Loading a program takes each `_assert_scalar` for a fact about all of it, even one in a branch."""
    if not condition:
        raise _error_type(message.partition(":")[0])(message)


@functools.cache
def _error_type(name: str) -> type[Exception]:
    """A RuntimeError that is also the built-in exception which the model raised."""
    kind = getattr(builtins, name, None)
    if isinstance(kind, type) and issubclass(kind, Exception) and not issubclass(RuntimeError, kind):
        return kind if issubclass(kind, RuntimeError) else type(name, (kind, RuntimeError), {})
    return RuntimeError


BRANCH = RegionOperator("latebind_branch", _branch)
LOOP = RegionOperator("latebind_loop", _loop)

_library = torch.library.Library("latebind", "FRAGMENT")
_library.define("jagged_parts(Tensor tensor, int ragged_dim, bool has_lengths) -> Tensor[]")
_library.define(
    "jagged(Tensor values, Tensor offsets, Tensor? lengths, int ragged_dim, SymInt? shortest,"
    " SymInt? longest) -> Tensor"
)
_library.define("require(SymBool condition, str message) -> ()")
_library.impl("require", _require, "CompositeExplicitAutograd")
for _key in ("CompositeImplicitAutograd", "CompositeImplicitAutogradNestedTensor"):
    _library.impl("jagged_parts", _jagged_parts, _key)
_library.impl("jagged", _jagged, "CompositeImplicitAutograd")

REQUIRE = torch.ops.latebind.require.default
torch.fx.node.has_side_effect(REQUIRE)
JAGGED_PARTS = torch.ops.latebind.jagged_parts.default
JAGGED = torch.ops.latebind.jagged.default
