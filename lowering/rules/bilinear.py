"""`F.bilinear` and its gradients, which ATen writes as sums over a product of three tensors."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from latebind.lowering.errors import Unsupported
from latebind.lowering.frontend.builder import Builder, Indices
from latebind.lowering.frontend.registry import lowers
from latebind.lowering.frontend.tensor_operations import axis, converted, permute, reshape
from latebind.lowering.rules.control import counted_loop
from latebind.lowering.rules.matmul import batched_product
from latebind.lowering.rules.views import select
from latebind.lowering.tensor_ir import dtypes, sizes
from latebind.lowering.tensor_ir.expr import Expr
from latebind.lowering.tensor_ir.sizes import Size
from latebind.lowering.tensor_ir.values import Value


@dataclass(frozen=True)
class _Factor:
    """A tensor, and which dimension of the whole product each of its own is."""

    value: Value
    dims: list[int]

    def extents(self, dims: Sequence[int]) -> list[Size]:
        return [self.value.shape[self.dims.index(dim)] for dim in dims]

    def grouped(self, b: Builder, *groups: Sequence[int]) -> Value:
        moved = permute(b, self.value, [self.dims.index(dim) for group in groups for dim in group])
        return reshape(b, moved, [sizes.product(self.extents(group)) for group in groups])

    def at(self, b: Builder, dim: int, position: Size) -> _Factor:
        if dim not in self.dims:
            return self
        others = [own for own in self.dims if own != dim]
        return _Factor(select(b, self.value, self.dims.index(dim), position), others)


def _contract(b: Builder, left: _Factor, right: _Factor, summed: Collection[int]) -> _Factor:
    """The product, summed over those of the dimensions `summed` that both have."""
    shared = [dim for dim in left.dims if dim in right.dims]
    inner, batch = [dim for dim in shared if dim in summed], [dim for dim in shared if dim not in summed]
    rows, columns = ([dim for dim in side.dims if dim not in shared] for side in (left, right))
    product = batched_product(b, left.grouped(b, batch, rows, inner), right.grouped(b, batch, inner, columns))
    shape = [*left.extents([*batch, *rows]), *right.extents(columns)]
    return _Factor(reshape(b, product, shape), [*batch, *rows, *columns])


@lowers("_trilinear")
def trilinear(b: Builder, *arguments: Any) -> Value:
    """A loop over the dimension `looped` keeps the product of the first two factors small."""
    tensors, lacking, (listed, looped) = arguments[:3], arguments[3:6], arguments[6:]
    rank, wide = tensors[0].rank + len(lacking[0]), dtypes.computed(b.dtype)
    summed, factors = {axis(dim, rank) for dim in listed}, []
    extents: dict[int, Size] = {}
    for x, absent in zip(tensors, lacking, strict=True):
        dims = sorted(set(range(rank)) - {axis(dim, rank) for dim in absent})
        factors.append(_Factor(converted(b, x, wide), dims))
        for dim, extent in zip(dims, x.shape, strict=True):
            b.check_equal(extents.setdefault(dim, extent), extent)
    if len(extents) < rank or any(sum(dim in factor.dims for factor in factors) < 2 for dim in summed):
        raise Unsupported("it is no bilinear layer's product")
    kept = [dim for dim in range(rank) if dim not in summed]

    def add_slice(position: Size, carried: Sequence[Value]) -> list[Value]:
        first, second, third = (factor.at(b, looped, position) for factor in factors)
        part = _contract(b, _contract(b, first, second, summed - set(third.dims)), third, summed)

        def write(i: Indices) -> tuple[list[Any], Expr]:
            return [position if dim == looped else i[part.dims.index(dim)] for dim in kept], part.value[i]

        return [b.scatter(carried[0], part.value.shape, write, "add", unique=True)]

    zeros = b.full([extents[dim] for dim in kept], wide, 0)
    return converted(b, counted_loop(b, extents[looped], [zeros], add_slice)[0], b.dtype)
