"""The operators that exported programs hold beside ATen's. Importing this lets such programs load."""

from __future__ import annotations

import builtins
import functools
import time

import torch
from torch import Tensor

from latebind._boundary.dense import has_data, overlap
from latebind._capture.operators import (  # noqa: F401 (registers them)
    attention,
    python_math,
    recurrent,
    segment_attention,
    segment_products,
    segments,
)
from latebind._torch_private.jagged import Jagged, jagged_values
from latebind._tracer.region_operators import BRANCH, LOOP

__all__ = ["BRANCH", "LOOP"]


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


def _require_contiguous(tensor: Tensor, message: str) -> None:
    if has_data(tensor) and not tensor.is_contiguous():
        raise RuntimeError(message)


def _require_disjoint(tensor: Tensor, others: list[Tensor], message: str) -> None:
    if any(overlap(tensor, other) for other in others):
        raise RuntimeError(message)


def _assign(state: Tensor, value: Tensor) -> None:
    copy = value.detach().clone(memory_format=torch.contiguous_format)
    state.set_(copy.untyped_storage(), 0, copy.shape, copy.stride())


def _read_clock(monotonic: bool) -> Tensor:
    """In nanoseconds."""
    return torch.tensor(time.monotonic_ns() if monotonic else time.time_ns(), device="cpu")


@functools.cache
def _error_type(name: str) -> type[Exception]:
    """A RuntimeError that is also the built-in exception which the model raised."""
    kind = getattr(builtins, name, None)
    if isinstance(kind, type) and issubclass(kind, Exception) and not issubclass(RuntimeError, kind):
        return kind if issubclass(kind, RuntimeError) else type(name, (kind, RuntimeError), {})
    return RuntimeError


_library = torch.library.Library("latebind", "FRAGMENT")
_library.define("jagged_parts(Tensor tensor, int ragged_dim, bool has_lengths) -> Tensor[]")
_library.define(
    "jagged(Tensor values, Tensor offsets, Tensor? lengths, int ragged_dim, SymInt? shortest,"
    " SymInt? longest) -> Tensor"
)
_library.define("require(SymBool condition, str message) -> ()")
_library.define("require_contiguous(Tensor tensor, str message) -> ()")
_library.define("require_disjoint(Tensor tensor, Tensor[] others, str message) -> ()")
_library.define("read_clock(bool monotonic) -> Tensor")
_library.define("assign_(Tensor(a!) state, Tensor value) -> ()")
_library.impl("assign_", _assign, "CompositeExplicitAutograd")
torch.library.register_fake("latebind::assign_", lambda state, value: None, lib=_library)
_library.impl("require_contiguous", _require_contiguous, "CompositeImplicitAutograd")
_library.impl("require_disjoint", _require_disjoint, "CompositeImplicitAutograd")
_library.impl("read_clock", _read_clock, "CompositeExplicitAutograd")
torch.library.register_fake(
    "latebind::read_clock", lambda monotonic: torch.empty((), dtype=torch.int64, device="cpu"), lib=_library
)
_library.impl("require", _require, "CompositeExplicitAutograd")
torch.library.register_fake("latebind::require", lambda condition, message: None, lib=_library)
for _key in ("CompositeImplicitAutograd", "CompositeImplicitAutogradNestedTensor"):
    _library.impl("jagged_parts", _jagged_parts, _key)
_library.impl("jagged", _jagged, "CompositeImplicitAutograd")

REQUIRE = torch.ops.latebind.require.default
REQUIRE_CONTIGUOUS = torch.ops.latebind.require_contiguous.default
REQUIRE_DISJOINT = torch.ops.latebind.require_disjoint.default
# Ends a program: a tensor of its state takes a value of any size.
ASSIGN = torch.ops.latebind.assign_.default
for _effect in (REQUIRE, REQUIRE_CONTIGUOUS, REQUIRE_DISJOINT, ASSIGN):
    torch.fx.node.has_side_effect(_effect)
READ_CLOCK = torch.ops.latebind.read_clock.default
JAGGED_PARTS = torch.ops.latebind.jagged_parts.default
JAGGED = torch.ops.latebind.jagged.default
