"""The pointwise functions of the IR. Every target implements each one under the same name."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Function:
    reference: Callable[..., Tensor]
    cost: int = 1  # in simple operations
    predicate: bool = False  # gives a bool, whatever it takes


def _total(divide: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    """Integer division that gives 0 for a zero divisor and wraps for the lowest integer over -1."""

    def reference(a: Tensor, b: Tensor) -> Tensor:
        if a.is_floating_point():
            return divide(a, b)
        result = divide(a, torch.where((b == 0) | (b == -1), 1, b))
        return torch.where(b == 0, 0, torch.where(b == -1, -result, result))

    return reference


_SIMPLE = "add sub mul neg abs minimum maximum floor ceil trunc round copysign where"
_TRANSCENDENTAL = (
    "exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"
    " erf erfc sigmoid lgamma pow atan2 hypot nextafter"
)

FUNCTIONS: dict[str, Function] = {
    **{name: Function(getattr(torch, name)) for name in _SIMPLE.split()},
    **{name: Function(getattr(torch, name), 16) for name in _TRANSCENDENTAL.split()},
    **{name: Function(getattr(torch, name), 4) for name in ("div", "sqrt", "rsqrt")},
    **{name: Function(getattr(torch, f"bitwise_{name}")) for name in ("and", "or", "xor", "not")},
    **{
        name: Function(getattr(torch, name), 1, True) for name in ("lt", "le", "eq", "ne", "isnan", "signbit")
    },
    "shift_left": Function(torch.bitwise_left_shift),
    "shift_right": Function(torch.bitwise_right_shift),
    "fmod": Function(_total(torch.fmod), 16),
    # Integers only.
    "floor_div": Function(_total(torch.floor_divide), 16),
    "trunc_div": Function(_total(lambda a, b: torch.div(a, b, rounding_mode="trunc")), 16),
    "remainder": Function(_total(torch.remainder), 16),
}
