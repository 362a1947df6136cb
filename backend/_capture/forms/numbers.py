"""`min` and `max` of numbers that may be NaN."""

from __future__ import annotations

from typing import Any

import torch

from latebind._capture.table import dense, form
from latebind._torch_private.patches.shapes.number_formulas import FloatMax, FloatMin
from latebind._torch_private.patches.shapes.python_numbers import extreme


@form(torch.sym_min, when=dense)
def minimum(a: Any, b: Any) -> Any:
    return extreme(FloatMin, a, b)


@form(torch.sym_max, when=dense)
def maximum(a: Any, b: Any) -> Any:
    return extreme(FloatMax, a, b)
