"""What lowering and the passes need to know of the code generator that comes after them."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from latebind.lowering.tensor_ir.values import CPU


@dataclass(frozen=True)
class Target:
    """The defaults describe the C++ target."""

    # Where kernels run. Tensors that are neither there nor on the CPU are left to ATen.
    device: torch.device = CPU
    # The points of a scatter run in any order, and the host waits for every size that it reads.
    is_gpu: bool = False
    # On a GPU: sums of floats must round the same way in every run.
    deterministic: bool = False
    # The library routines that it lacks, which rules then write as loops.
    missing_routines: tuple[str, ...] = ()
    # About how many elements one part of a split reduction reads.
    reduction_chunk: int = 8192


CPP = Target()
