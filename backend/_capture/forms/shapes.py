"""Views, slices and factories whose PyTorch versions branch on a size or fix its value."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from latebind._capture.table import dense, form, shape_rule
from latebind._torch_private import builtins
from latebind._torch_private.patches.shapes.late_guards import is_inside_region
from latebind._torch_private.symbols import Size, is_late, known, require

aten = torch.ops.aten


def _unit_dims(input: Tensor, dim: int | Sequence[int] | None, more: Sequence[int]) -> list[int] | None:
    """PyTorch assumes that a late size is not 1. The rank depends on it, so ask, and be refused.

    None unless a size is 1 only inside the branch being traced, which PyTorch cannot know.
    """
    dims = range(input.dim()) if dim is None else dim if isinstance(dim, Sequence) else (dim, *more)
    units = [each % input.dim() for each in dims if input.shape[each] == 1]
    return None if all(known(input.shape[each] == 1) for each in units) else units


@form("squeeze", aten.squeeze, aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims)
def squeeze(input: Tensor, dim: int | Sequence[int] | None = None, *more: int) -> Any:
    if (units := _unit_dims(input, dim, more)) is None:
        return NotImplemented
    for each in sorted(units, reverse=True):
        input = input.select(each, 0)
    return input


@form("squeeze_copy")
def squeeze_copy(input: Tensor, *dims: Any, **named: Any) -> Tensor:
    return input.squeeze(*dims, **named).clone(memory_format=torch.contiguous_format)


@form("squeeze_")
def squeeze_in_place(input: Tensor, dim: int | Sequence[int] | None = None, *more: int) -> Any:
    if _unit_dims(input, dim, more) is not None:
        raise RuntimeError("squeeze_ cannot drop a size that is 1 only in this branch; use squeeze")
    return NotImplemented


@shape_rule(aten.slice.Tensor)
def slice_shape(x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: Size = 1) -> Any:
    """One formula for `x[1:]` and `x[:-1]`, so that their sizes are seen to be equal."""
    end = 0 if end is None or (isinstance(end, int) and end >= 2**62) else end or None
    if (
        not all(isinstance(number, int) for number in (start, end, step))
        or start <= 0
        or end > 0
        or step != 1
    ):
        return NotImplemented
    shape = list(x.shape)
    if not is_late(shape[dim]) or known(shape[dim] >= start - end):
        return NotImplemented
    offset = x.storage_offset() + torch.sym_min(start, shape[dim]) * x.stride(dim)
    shape[dim] = torch.sym_max(shape[dim] - start + end, 0)
    return x.as_strided(shape, x.stride(), offset)


@shape_rule(aten.view.default, aten._unsafe_view.default)
def scalar_view_shape(x: Tensor, size: Sequence[Size]) -> Any:
    """PyTorch squeezes each dimension, which keeps one that is known to be 1 only by a check."""
    if size:
        return NotImplemented
    for each in x.shape:
        torch._check(each == 1, lambda: "shape '[]' is invalid for an input that has not exactly one element")
    return x.as_strided((), (), x.storage_offset())


@shape_rule(aten.view_copy.default)
def scalar_copy_shape(x: Tensor, size: Sequence[Size]) -> Any:
    return NotImplemented if size else x.view(()).clone()


@form("reshape", "view")
def reshape_in_region(input: Tensor, *sizes: Any) -> Any:
    """To infer a size, PyTorch asserts that the others are not 0, which tracing cannot learn in a region."""
    shape = list(sizes[0] if len(sizes) == 1 and isinstance(sizes[0], Sequence) else sizes)
    given = [size for size in shape if not (isinstance(size, int) and size == -1)]
    if not (is_inside_region() and len(given) == len(shape) - 1 and is_late(given)):
        return NotImplemented
    others = math.prod(given)
    require(others != 0, "cannot infer a size when another is 0")
    inferred = input.numel() // others
    return input.reshape([inferred if isinstance(size, int) and size == -1 else size for size in shape])


def _tail(x: Tensor, dim: int, count: Size) -> Tensor:
    return x.narrow(dim, x.shape[dim] - count, count)


@form("diff")
def diff(
    input: Tensor, n: int = 1, dim: int = -1, prepend: Tensor | None = None, append: Tensor | None = None
) -> Any:
    if n < 1:
        return NotImplemented
    parts = [part for part in (prepend, input, append) if part is not None]
    x = torch.cat(parts, dim) if len(parts) > 1 else input
    for _ in range(n):
        count = torch.sym_max(x.shape[dim] - 1, 0)
        later, earlier = _tail(x, dim, count), x.narrow(dim, 0, count)
        x = later ^ earlier if x.dtype == torch.bool else later - earlier
    return x


@form("tensor_split")
def tensor_split(input: Tensor, sections: Any, dim: int = 0) -> Any:
    if not (isinstance(sections, int) and sections > 0):
        return NotImplemented
    each, longer = input.shape[dim] // sections, input.shape[dim] % sections
    ends = [index * each + torch.sym_min(longer, index) for index in range(sections + 1)]
    return tuple(input.narrow(dim, start, end - start) for start, end in itertools.pairwise(ends))


@form("chunk")
def chunk(input: Tensor, chunks: int, dim: int = 0) -> Any:
    """Only an even division gives the same number of pieces at every size."""
    if not known(input.shape[dim] % chunks == 0):
        return NotImplemented
    return input.split([input.shape[dim] // chunks] * chunks, dim)


@form("roll")
def roll(input: Tensor, shifts: Any, dims: Any = ()) -> Any:
    if not is_late(shifts):
        return NotImplemented
    shifts, dims = (list(each) if isinstance(each, Sequence) else [each] for each in (shifts, dims))
    if not dims:
        return input.flatten().roll(shifts, [0]).reshape(input.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        size = input.shape[dim]
        input = input.index_select(
            dim, (torch.arange(size, device=input.device) - shift) % torch.sym_max(size, 1)
        )
    return input


@form(torch.as_tensor, torch.asarray)
def as_tensor(data: Any, dtype: torch.dtype | None = None, device: Any = None) -> Any:
    return NotImplemented if isinstance(data, Tensor) else builtins.tensor(data, dtype=dtype, device=device)


@form("new_tensor")
def new_tensor(input: Tensor, data: Any, *, dtype: torch.dtype | None = None, device: Any = None) -> Any:
    return as_tensor(data, dtype or input.dtype, device or input.device) if is_late(data) else NotImplemented


@form(builtins.pad)
def pad(input: Tensor, pad: Sequence[Size], mode: str = "constant", value: float | None = None) -> Any:
    """Every mode but "constant" gathers, by a rule for the positions beyond the edges."""
    dims = len(pad) // 2
    if (
        mode == "constant" and value is not None and is_late(value)
    ):  # PyTorch would make a Python float of it.
        is_inside = builtins.pad(torch.ones_like(input, dtype=torch.bool), pad)
        return builtins.pad(input, pad).masked_fill(~is_inside, value)
    if mode not in ("circular", "reflect", "replicate") or value or input.dim() - dims not in (1, 2):
        return NotImplemented
    for dim, before, after in zip(range(-1, -dims - 1, -1), pad[::2], pad[1::2], strict=True):
        size = input.shape[dim]
        positions = torch.arange(size + before + after, device=input.device) - before
        if mode == "circular":
            require(
                (before <= size) & (after <= size), "Padding value causes wrapping around more than once."
            )
            positions = positions % torch.sym_max(size, 1)
        elif mode == "reflect":
            require((before < size) & (after < size), "Padding size should be less than the input dimension")
            positions = size - 1 - (size - 1 - positions.abs()).abs()
        else:
            require(size > 0, "Cannot replicate the edge of an empty dimension")
            positions = positions.clamp(0, size - 1)
        input = input.index_select(dim, positions)
    return input


@form("fill_diagonal_", when=dense)
def fill_diagonal(input: Tensor, fill_value: Any, wrap: bool = False) -> Any:
    if input.dim() != 2 or wrap:
        return NotImplemented
    rows, columns = (torch.arange(size, device=input.device) for size in input.shape)
    return input.masked_fill_(rows[:, None] == columns, fill_value)


@form(torch.linspace)
def linspace(
    start: Any, end: Any, steps: Size, *, dtype: torch.dtype | None = None, device: Any = None
) -> Any:
    if isinstance(start, complex) or isinstance(end, complex):
        return NotImplemented
    require(steps >= 0, "number of steps must be non-negative")
    if dtype is not None and not (dtype.is_floating_point or dtype.is_complex):
        start, end = (x.trunc() if isinstance(x, Tensor) else math.trunc(x) for x in (start, end))
    positions = torch.arange(steps, dtype=torch.float64, device=device)
    step = (end - start) / torch.full((), torch.sym_max(steps - 1, 1), dtype=torch.float64, device=device)
    # Counting from the nearer end makes both ends exact.
    is_early = positions < torch.sym_max(steps // 2, 1)
    values = torch.where(is_early, start + step * positions, end - step * (steps - 1 - positions))
    return values.to(dtype or torch.get_default_dtype())


def _register_triangle(name: str) -> None:
    @form(f"{name}_indices")
    def indices(
        row: Size, col: Size, offset: Size = 0, *, dtype: torch.dtype = torch.int64, device: Any = None
    ) -> Tensor:
        rows, columns = (torch.arange(size, device=device) for size in (row, col))
        above = columns - rows[:, None]
        return (above >= offset if name == "triu" else above <= offset).nonzero().T.to(dtype).contiguous()


_register_triangle("triu")
_register_triangle("tril")
