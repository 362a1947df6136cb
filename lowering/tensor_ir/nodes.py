"""The base of every scalar expression, apart from `expr` because tensors and loads refer to each other."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, TypeAlias

import torch

from latebind.lowering.tensor_ir.dtypes import Number
from latebind.lowering.tensor_ir.sizes import Size

ExprLike: TypeAlias = "Expr | Size | Number"

# What `a + b` and `tensor[i]` call: `apply` and `load`. `scalar`, which is built on this module, adds them.
CONSTRUCTORS: dict[str, Callable[..., Expr]] = {}


class _Interned(type):
    _nodes: ClassVar[weakref.WeakValueDictionary[tuple[Any, ...], Any]] = weakref.WeakValueDictionary()

    def __call__(cls, *fields: Any) -> Any:
        # Floats are compared as text, which tells -0.0 from 0.0 and makes NaN equal itself.
        key = (cls, *(repr(field) if isinstance(field, float) else field for field in fields))
        node = _Interned._nodes.get(key)
        if node is None:
            node = _Interned._nodes[key] = super().__call__(*fields)
        return node


def _operator(name: str, reflected: bool = False) -> Any:
    def method(self: Expr, other: ExprLike) -> Expr:
        left, right = (other, self) if reflected else (self, other)
        return CONSTRUCTORS["apply"](name, left, right)

    return method


class Expr(metaclass=_Interned):
    """Operators build expressions, except `==` and `!=`, which compare nodes: use `scalar.eq`."""

    @property
    def dtype(self) -> torch.dtype:
        return torch.int64

    @property
    def children(self) -> tuple[Expr, ...]:
        return ()

    @property
    def own_sizes(self) -> tuple[Size, ...]:
        return ()

    @cached_property
    def free(self) -> frozenset[Var]:
        """The loop variables that this depends on."""
        return frozenset().union(*(child.free for child in self.children))

    @cached_property
    def depth(self) -> int:
        return 1 + max((child.depth for child in self.children), default=0)

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __and__, __rand__ = _operator("and"), _operator("and", True)
    __or__, __ror__ = _operator("or"), _operator("or", True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", True)
    __le__, __ge__ = _operator("le"), _operator("le", True)

    def __neg__(self) -> Expr:
        return CONSTRUCTORS["apply"]("neg", self)

    def __invert__(self) -> Expr:
        return CONSTRUCTORS["apply"]("not", self)

    def __bool__(self) -> bool:
        raise TypeError("an expression has no truth value while compiling")


@dataclass(frozen=True, eq=False, repr=False)
class Var(Expr):
    """A loop variable in [0, extent). Levels count from the outermost loop."""

    level: int
    extent: Size

    @property
    def own_sizes(self) -> tuple[Size, ...]:
        return (self.extent,)

    @cached_property
    def free(self) -> frozenset[Var]:
        return frozenset([self])
