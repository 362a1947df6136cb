"""Accepts the gradient of a jagged result in any layout.

AOTAutograd would make it contiguous on every backward call, through the subclass's Python dispatch, and
then do the same for its values. The values are all that the graph reads.
"""

from __future__ import annotations

from typing import Any

from torch._functorch._aot_autograd.schemas import MemoryFormatMeta

from latebind._torch_private.jagged import is_jagged
from latebind._torch_private.patches.gate import Hook, intercept


class _Anything:
    def __eq__(self, other: object) -> bool:
        return True


def install() -> None:
    intercept(MemoryFormatMeta, "from_tensor", _expected_layout)


def _expected_layout(original: Hook, tangent: Any, *args: Any, **kwargs: Any) -> Any:
    if is_jagged(tangent):
        anything: Any = _Anything()
        return MemoryFormatMeta(size=anything, stride=anything)
    return original(tangent, *args, **kwargs)
