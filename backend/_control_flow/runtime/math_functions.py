"""Python's `math` functions, for numbers that depend on data."""

from __future__ import annotations

import math
from typing import Any

import torch

from latebind._capture.operators.python_math import python_math
from latebind.lowering.frontend import python_floats

_TESTS: dict[str, Any] = {
    "isfinite": lambda x: abs(x) < math.inf,
    "isinf": lambda x: abs(x) == math.inf,
    "isnan": lambda x: torch.sym_not(x <= math.inf),
}
MATH_FUNCTIONS = (*sorted(python_floats.MATH_FUNCTIONS), *_TESTS)


def call_math(name: str, *numbers: Any) -> Any:
    """`math.<name>` of numbers, of which some are symbolic."""
    if name in _TESTS:
        return _TESTS[name](torch.sym_float(*numbers))
    boxes = [torch.scalar_tensor(torch.sym_float(x), dtype=torch.float64, device="cpu") for x in numbers]
    return python_math(name, boxes).item()
