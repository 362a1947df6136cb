"""Gives us the first word on the shape of each ATen call, and marks PyTorch's shape functions as such."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

from latebind._torch_private.patches.gate import Hook, intercept
from latebind._torch_private.patches.shapes.late_guards import Stage, inside

# PyTorch folds these when their operand is a small constant. Shape functions call them, so the result of
# `torch.tensor([3])[i]` would be a constant too, with whatever the memory held.
_UNINITIALISED = ("aten::empty_like", "aten::new_empty", "aten::new_empty_strided")


def install(rules: Mapping[str, Callable[..., Any]]) -> None:
    """`rules` is keyed by names such as "aten::expand"; a rule may return NotImplemented."""

    def dispatch(
        original: Hook,
        mode: FakeTensorMode,
        op: Any,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if not isinstance(op, OpOverload) or _is_traced_through(op):
            return original(mode, op, types, args, kwargs)
        with inside(Stage.SHAPE_FUNCTION):
            if (rule := rules.get(op.name())) and all(kind is FakeTensor for kind in types):
                with mode:
                    result = rule(*args, **kwargs)
                if result is not NotImplemented:
                    return result
            result = original(mode, op, types, args, kwargs)
        if op.name() in _UNINITIALISED and isinstance(result, FakeTensor):
            result.constant = None
        return result

    intercept(FakeTensorMode, "dispatch", dispatch)


def _is_traced_through(op: OpOverload) -> bool:
    return not torch._C._dispatch_has_kernel(op.name()) or op._can_decompose()
