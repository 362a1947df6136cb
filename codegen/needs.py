"""What a C++ source needs from the toolchain."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Needs:
    # The headers that it includes, as it spells them. The kernels that they declare are linked in.
    headers: tuple[str, ...]
    # How many sections it has under `LB_BUILDS`, which can be compiled side by side.
    parts: int = 1
    # Whether it calls a library routine in float64. Without those, the kernels compile in half the time.
    float64_routines: bool = True
