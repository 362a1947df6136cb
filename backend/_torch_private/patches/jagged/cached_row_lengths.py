"""Makes the lengths cached in a jagged input late sizes, so that a row of 0 or 1 compiles nothing new.

PyTorch stores each as the first size of an empty tensor, and Dynamo specialises input sizes of 0 and 1.
"""

from __future__ import annotations

from typing import Any

from torch._dynamo.variables import builder
from torch.fx.experimental.symbolic_shapes import DimDynamic

from latebind._torch_private.patches.gate import Hook, intercept


def install() -> None:
    intercept(builder, "_automatic_dynamic", _choose_dynamic_sizes)


def _choose_dynamic_sizes(
    original: Hook, tensor: Any, translator: Any, source: Any, *args: Any, **kwargs: Any
) -> Any:
    context = original(tensor, translator, source, *args, **kwargs)
    if getattr(source, "member", None) in ("_min_seqlen_tensor", "_max_seqlen_tensor"):
        context.dynamic_sizes[:] = [DimDynamic.UNBACKED, DimDynamic.STATIC]
        context.constraint_sizes[:] = [None, None]
    return context
