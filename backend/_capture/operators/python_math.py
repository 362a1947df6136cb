"""Python's `math` functions and `round` as an operator, since a saved program cannot hold them."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from latebind.lowering.frontend.python_floats import MATH_FUNCTIONS


@torch.library.custom_op("latebind::python_math", mutates_args=())
def python_math(name: str, operands: list[Tensor]) -> Tensor:
    """The operands and the result are 0-d float64 tensors."""
    numbers = [operand.item() for operand in operands]
    if name == "round":
        return operands[0].new_tensor(round(numbers[0], int(numbers[1])))
    if name not in MATH_FUNCTIONS:
        raise ValueError(f"latebind::python_math has no function {name!r}")
    return operands[0].new_tensor(getattr(math, name)(*numbers))


@python_math.register_fake
def _(name: str, operands: list[Tensor]) -> Tensor:
    return torch.empty_like(operands[0])
