"""A gradient that exists on some paths only.

Eager leaves `None` for a weight whose layer did not run, and an optimiser then skips it. Zeros would not
do, and a formula may turn them into NaN.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, TypeAlias

import torch
from torch import Tensor

# Whether a gradient exists: on every path, or where a bool of no dimensions says so.
Flag: TypeAlias = Literal[True] | Tensor


@dataclass(frozen=True, eq=False)
class Gradient:
    value: Tensor
    exists: Flag = True
    is_masked: bool = False  # whether it is known to hold zeros where it does not exist

    @staticmethod
    def absent(like: Tensor) -> Gradient:
        zeros = torch.zeros(like.shape, dtype=like.dtype, device=like.device)
        return Gradient(zeros, torch.zeros((), dtype=torch.bool, device="cpu"), is_masked=True)

    def masked(self) -> Tensor:
        return self.value if self.exists is True or self.is_masked else self.value.where(self.exists, 0)

    def flag(self) -> Tensor:
        return torch.ones((), dtype=torch.bool, device="cpu") if self.exists is True else self.exists

    def __add__(self, other: Gradient) -> Gradient:
        if self.exists is other.exists:
            return Gradient(self.value + other.value, self.exists, self.is_masked and other.is_masked)
        return Gradient(self.masked() + other.masked(), any_of([self.exists, other.exists]), is_masked=True)


def any_of(flags: Iterable[Flag]) -> Flag:
    first, *others = {id(flag): flag for flag in flags}.values()
    if not others:
        return first
    rest = any_of(others)
    return True if first is True or rest is True else first | rest
