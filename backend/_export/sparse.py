"""Sparse tensors that a program builds, traced as dense tensors of indices and values."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from latebind._torch_private import tensor_kinds
from latebind._torch_private.symbols import Size, match_sizes, read_size, require_all
from latebind._tracer.interruptions import Refusal

Function = Callable[..., Any]
_OPERATIONS: dict[str, Function] = {}
# What the stand-in itself knows.
_METADATA = "device dim dtype is_complex is_cpu is_cuda is_floating_point is_nested ndim numel shape size"


class Sparse(Tensor):
    """In either layout it has COO's `places`, [sparse dimensions, count], and `elements`, [count, *dense]."""

    places: Tensor
    elements: Tensor
    is_unique: bool  # whether the places ascend, with none repeated
    kind: torch.layout

    def __new__(
        cls,
        places: Tensor,
        elements: Tensor,
        shape: Sequence[Size],
        is_unique: bool,
        kind: Any = torch.sparse_coo,
    ) -> Sparse:
        self = tensor_kinds.wrapper_like(cls, shape, elements)
        self.places, self.elements, self.is_unique, self.kind = places, elements, is_unique, kind
        return self

    def __init__(self, *_: Any) -> None:
        pass

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["places", "elements"], (self.is_unique, self.kind)

    @staticmethod
    def __tensor_unflatten__(parts: Mapping[str, Tensor], rest: Any, shape: Any, _: Any) -> Sparse:
        return Sparse(parts["places"], parts["elements"], shape, *rest)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
        if name in _METADATA.split():
            with tensor_kinds.without_overrides():
                return function(*args, **kwargs or {})
        result = _OPERATIONS[name](*args, **kwargs or {}) if name in _OPERATIONS else NotImplemented
        return _refuse(name) if result is NotImplemented else result

    @classmethod
    def __torch_dispatch__(cls, op: Any, *_: Any, **__: Any) -> NoReturn:  # type: ignore[override]
        _refuse(str(op))

    def with_elements(self, elements: Tensor) -> Sparse:
        return Sparse(self.places, elements, self.shape, self.is_unique, self.kind)

    @property
    def extents(self) -> Sequence[Size]:
        """Of the sparse dimensions."""
        return self.shape[: self.places.shape[0]]

    def keys(self) -> Tensor:
        """The position of each place in row-major order."""
        return sum(row * math.prod(self.extents[dim + 1 :]) for dim, row in enumerate(self.places))  # type: ignore[return-value]


def _refuse(name: str) -> NoReturn:
    raise Refusal(f"cannot export this call of `{name}` on a sparse tensor.", "Call `to_dense()` first.")


def _operation(names: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        _OPERATIONS.update(dict.fromkeys(names.split(), function))
        return function

    return register


# Making them


def _from_coordinates(
    indices: Any,
    values: Any,
    size: Any = None,
    *,
    dtype: Any = None,
    device: Any = None,
    is_coalesced: Any = None,
    **_: Any,
) -> Sparse:
    elements = torch.as_tensor(values, dtype=dtype, device=device)
    places = torch.as_tensor(indices, dtype=torch.int64, device=elements.device)
    torch._check(places.shape[1] == elements.shape[0], lambda: "there must be one value for each index")
    if size is None:
        highest = torch.nn.functional.pad(places, (0, 1), value=-1).amax(1)
        size = [*(read_size(each + 1) for each in highest), *elements.shape[1:]]
    for row, extent in zip(places, size, strict=False):
        require_all((row >= 0) & (row < extent), "an index of a sparse tensor is out of range")
    return Sparse(places, elements, size, bool(is_coalesced))


def _from_rows(crow_indices: Any, col_indices: Any, values: Any, size: Any = None, **options: Any) -> Sparse:
    starts, columns = (torch.as_tensor(each, dtype=torch.int64) for each in (crow_indices, col_indices))
    if starts.dim() != 1:
        _refuse("sparse_csr_tensor with a batch")
    rows = torch.repeat_interleave(starts.diff(), output_size=columns.shape[0])
    x = _from_coordinates(torch.stack([rows, columns]), values, size, **options)
    return Sparse(x.places, x.elements, (starts.shape[0] - 1, *x.shape[1:]), True, torch.sparse_csr)


@_operation("to_sparse to_sparse_coo")
def _to_coordinates(x: Tensor, sparse_dim: int | None = None, *, layout: Any = torch.sparse_coo) -> Any:
    if layout != torch.sparse_coo:
        return _to_rows(x) if layout == torch.sparse_csr else _refuse(f"to_sparse({layout})")
    if isinstance(x, Sparse):
        return Sparse(x.places, x.elements, x.shape, x.is_unique)
    is_kept = (x != 0).unsqueeze(-1).flatten(sparse_dim or x.dim()).any(-1)
    return Sparse(is_kept.nonzero().T, x[is_kept], x.shape, True)


@_operation("to_sparse_csr")
def _to_rows(x: Tensor) -> Sparse:
    if x.dim() != 2:
        _refuse("to_sparse_csr with a batch")
    unique = _coalesce(_to_coordinates(x))
    return Sparse(unique.places, unique.elements, x.shape, True, torch.sparse_csr)


CONSTRUCTORS: dict[Any, Function] = {
    torch.sparse_coo_tensor: _from_coordinates,
    torch.sparse_csr_tensor: _from_rows,
    Tensor.to_sparse: _to_coordinates,
    Tensor.to_sparse_coo: _to_coordinates,
    Tensor.to_sparse_csr: _to_rows,
}


# Reading them


@_operation("coalesce")
def _coalesce(x: Sparse) -> Sparse:
    if x.is_unique:
        return x
    keys, owners = x.keys().unique(return_inverse=True)
    sums = x.elements.new_zeros(keys.shape[0], *x.elements.shape[1:]).index_add(0, owners, x.elements)
    extents = [torch.sym_max(extent, 1) for extent in x.extents]
    places = [keys // math.prod(extents[dim + 1 :]) % extent for dim, extent in enumerate(extents)]
    return Sparse(torch.stack(places), sums, x.shape, True)


@_operation("to_dense")
def _to_dense(x: Sparse) -> Tensor:
    flat = x.elements.new_zeros(math.prod(x.extents), *x.elements.shape[1:])
    return flat.index_add(0, x.keys(), x.elements).view(x.shape)


@_operation("crow_indices")
def _row_starts(x: Sparse) -> Tensor:
    return torch.searchsorted(x.places[0].contiguous(), torch.arange(x.shape[0] + 1, device=x.device))


def _coalesced(x: Sparse) -> Sparse:
    if not x.is_unique:
        raise RuntimeError("this sparse tensor is not coalesced, so call .coalesce() first")
    return x


_OPERATIONS |= {
    "_indices": lambda x: x.places,
    "_nnz": lambda x: x.places.shape[1],
    "_values": lambda x: x.elements.detach(),
    "col_indices": lambda x: x.places[1],
    "dense_dim": lambda x: x.elements.dim() - 1,
    "indices": lambda x: _coalesced(x).places,
    "is_coalesced": lambda x: x.is_unique,
    "is_sparse": lambda x: x.kind == torch.sparse_coo,
    "is_sparse_csr": lambda x: x.kind == torch.sparse_csr,
    "layout": lambda x: x.kind,
    "requires_grad": lambda x: x.elements.requires_grad,
    "sparse_dim": lambda x: x.places.shape[0],
    "values": lambda x: _coalesced(x).elements,
}


# Computing with them


def _on_elements(name: str, is_linear: bool) -> None:
    @_operation(name)
    def apply(x: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(x, Sparse) or any(isinstance(each, Tensor) and each.dim() for each in args):
            return NotImplemented
        x = x if is_linear else _coalesce(x)
        return x.with_elements(getattr(x.elements, name)(*args, **kwargs))


for _name in ("clone", "detach", "div", "double", "float", "half", "neg", "to", "__truediv__"):
    _on_elements(_name, is_linear=True)
for _name in ("abs", "log1p", "pow", "relu", "sign", "sin", "sqrt", "square", "tanh"):
    _on_elements(_name, is_linear=False)


@_operation("mul __mul__ __rmul__")
def _multiply(first: Any, second: Any) -> Any:
    x, other = (first, second) if isinstance(first, Sparse) else (second, first)
    if isinstance(other, Sparse) or (isinstance(other, Tensor) and other.dim() > x.dim()):
        return NotImplemented
    is_spread = isinstance(other, Tensor) and other.dim()
    return x.with_elements(x.elements * (other.expand(x.shape)[tuple(x.places)] if is_spread else other))


@_operation("add __add__ __radd__")
def _add(first: Any, second: Any) -> Any:
    if not isinstance(second, Sparse):
        return NotImplemented
    if not isinstance(first, Sparse):
        return first + _to_dense(second)
    match_sizes(first.shape, second.shape, "sparse tensors that are added must have one shape")
    places, elements = (
        torch.cat([first.places, second.places], 1),
        torch.cat([first.elements, second.elements]),
    )
    total = Sparse(places, elements, first.shape, False)
    if first.kind == torch.sparse_csr:
        return _to_rows(total)
    return _coalesce(total) if first.is_unique and second.is_unique else total


@_operation("t T mT transpose")
def _transpose(x: Sparse, dim0: int = 0, dim1: int = 1) -> Any:
    if x.dim() != 2 or x.elements.dim() != 1:
        return NotImplemented
    return x if (dim0 - dim1) % 2 == 0 else Sparse(x.places.flip(0), x.elements, x.shape[::-1], False)


@_operation("mm matmul mv spmm _sparse_mm __matmul__")
def _product(left: Tensor, right: Tensor) -> Any:
    if isinstance(right, Sparse):
        is_plain = not isinstance(left, Sparse) and left.dim() == 2
        return _product(_transpose(right), left.T).T.contiguous() if is_plain else NotImplemented
    assert isinstance(left, Sparse)
    if left.dim() != 2 or left.elements.dim() != 1 or right.dim() not in (1, 2):
        return NotImplemented
    torch._check(left.shape[1] == right.shape[0], lambda: "the shapes of a product's operands do not match")
    terms = right.index_select(0, left.places[1]) * (
        left.elements[:, None] if right.dim() == 2 else left.elements
    )
    return terms.new_zeros(left.shape[0], *right.shape[1:]).index_add(0, left.places[0], terms)


@_operation("addmm _sparse_addmm")
def _product_plus(x: Tensor, left: Tensor, right: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Any:
    product = NotImplemented if isinstance(x, Sparse) else _product(left, right)
    if product is NotImplemented:
        return product
    return product * alpha if beta == 0 else x * beta + product * alpha


@_operation("sum _sparse_sum")
def _sum(x: Sparse, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    if dim is None:
        return x.elements.sum(dtype=dtype)
    summed, count = {each % x.dim() for each in ([dim] if isinstance(dim, int) else dim)}, x.places.shape[0]
    dense = [each - count + 1 for each in summed if each >= count]
    elements = x.elements.unsqueeze(-1).sum([*dense, -1], keepdim, dtype=dtype)
    elements = elements.squeeze(-1) if keepdim else elements
    rows = [row * (n not in summed) for n, row in enumerate(x.places) if keepdim or n not in summed]
    if not rows:
        return elements.sum(0)
    shape = [1 if n in summed else extent for n, extent in enumerate(x.shape) if keepdim or n not in summed]
    total = _coalesce(Sparse(torch.stack(rows), elements, shape, False))
    return _to_rows(total) if x.kind == torch.sparse_csr else total


@_operation("_sparse_softmax")
def _softmax(x: Sparse, dim: int, dtype: Any = None) -> Any:
    """Over the elements that are stored."""
    x, dim = _coalesce(x), dim % x.dim()
    if dtype is not None or dim >= x.places.shape[0] or x.elements.dim() != 1:
        return NotImplemented
    groups, owners = (x.keys() - x.places[dim] * math.prod(x.extents[dim + 1 :])).unique(return_inverse=True)
    zeros = x.elements.new_zeros(groups.shape[0])
    highest = zeros.scatter_reduce(0, owners, x.elements.detach(), "amax", include_self=False)
    weights = (x.elements - highest[owners]).exp()
    return x.with_elements(weights / zeros.index_add(0, owners, weights)[owners])
