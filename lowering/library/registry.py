"""The table of routines, by name."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

Shapes = Sequence[Sequence[int]]
Reference = Callable[..., Sequence[Tensor]]


@dataclass(frozen=True)
class Routine:
    """All that the compiler knows of a routine, beside how each target writes its call."""

    # What it computes. The interpreter runs this.
    reference: Reference
    # The header of the C++ runtime that declares it. It is empty if only the GPU's library has it.
    header: str
    # Whether the GPU's library has it. If not, rules write it as loops, or leave it to ATen.
    on_gpu: bool = True
    # Whether its GPU kernels are compiled for the widths of `q` and `v`, where those are fixed.
    takes_widths: bool = False
    # Whether it takes from the random generator.
    draws: bool = False
    # Whether it reads or changes anything else that is not its operand or result.
    is_impure: bool = False
    # The message of the RuntimeError that it raises for bad data, if it can.
    failure: str | None = None
    # The architectures on which it runs in XNNPACK when its weights are frozen, in any dtype but float64.
    xnnpack_on: tuple[str, ...] = ()


ROUTINES: dict[str, Routine] = {}


def routine(header: str, **facts: Any) -> Callable[[Reference], Reference]:
    def register(reference: Reference) -> Reference:
        ROUTINES[reference.__name__] = Routine(reference, header, **facts)
        return reference

    return register
