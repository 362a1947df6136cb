"""Numbers from data: `min` and `max` of those that may be NaN, and those that scale an operand."""

from __future__ import annotations

from typing import Any

import torch

from latebind._capture.table import Function, dense, form, function_variants
from latebind._torch_private.patches.shapes.number_formulas import FloatMax, FloatMin
from latebind._torch_private.patches.shapes.python_numbers import extreme
from latebind._torch_private.symbols import is_late

# By the keyword of the factor: the functions, and the position of the operand that it scales.
_SCALED = {
    "alpha": {"add": 1, "sub": 1, "subtract": 1, "index_add": 3},
    "value": {"addcdiv": 1, "addcmul": 1},
}


@form(torch.sym_min, when=dense)
def minimum(a: Any, b: Any) -> Any:
    return extreme(FloatMin, a, b)


@form(torch.sym_max, when=dense)
def maximum(a: Any, b: Any) -> Any:
    return extreme(FloatMax, a, b)


def _register_scaling(function: Function, keyword: str, position: int) -> None:
    @form(function)
    def scale_first(*args: Any, **kwargs: Any) -> Any:
        """The gradient's formula would ask whether the factor is 1."""
        operand = args[position] if position < len(args) else None
        if not (
            is_late(kwargs.get(keyword)) and isinstance(operand, torch.Tensor) and operand.is_floating_point()
        ):
            return NotImplemented
        scaled = operand * kwargs.pop(keyword)
        return function(*args[:position], scaled, *args[position + 1 :], **kwargs)


for _keyword, _positions in _SCALED.items():
    for _name, _position in _positions.items():
        for _function in function_variants(_name, f"{_name}_"):
            _register_scaling(_function, _keyword, _position)
