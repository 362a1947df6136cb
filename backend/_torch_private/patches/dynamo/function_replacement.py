"""Makes Dynamo trace a function of ours in place of one of PyTorch's."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any

from torch._dynamo.variables import SkipFunctionVariable, TorchInGraphFunctionVariable, UserFunctionVariable

from latebind._torch_private.patches.dynamo import takeover
from latebind._torch_private.patches.gate import Hook, intercept

# Dynamo makes operators of these that only Inductor compiles.
_BECOME_LOOPS = (
    "torch._higher_order_ops.associative_scan.associative_scan",
    "torch._higher_order_ops.map.map",
    "torch._higher_order_ops.scan.scan",
    "torch.nn.attention.flex_attention.create_block_mask",
    "torch.nn.attention.flex_attention.flex_attention",
)
_running: ContextVar[object] = ContextVar("latebind_replacement", default=None)


def install(replacements: Mapping[Callable[..., Any] | str, Callable[..., Any]]) -> None:
    """Inside a replacement, the name of the function that it replaces means the original."""

    def call(original: Hook, callee: Any, translator: Any, args: Any, kwargs: Any) -> Any:
        is_python = isinstance(callee, UserFunctionVariable)
        function = callee.fn if is_python else callee.value
        replacement: Any = next((ours for theirs, ours in replacements.items() if theirs is function), None)
        if is_python and replacement is None:
            replacement = replacements.get(f"{function.__module__}.{function.__qualname__}")
        if is_python and f"{function.__module__}.{function.__qualname__}" in _BECOME_LOOPS:
            takeover.request(translator)
        if replacement is None or replacement is _running.get():
            return original(callee, translator, args, kwargs)
        bound = callee.self_args() if is_python else []
        token = _running.set(replacement)
        try:
            return UserFunctionVariable(replacement).call_function(translator, [*bound, *args], kwargs)
        finally:
            _running.reset(token)

    for kind in (SkipFunctionVariable, TorchInGraphFunctionVariable, UserFunctionVariable):
        intercept(kind, "call_function", call)
