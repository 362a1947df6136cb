"""Compiling a callable apart from the user's own compilations of the same code."""

from __future__ import annotations

import collections
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo import pgo


def compile_isolated(model: Callable[..., Any], backend: Callable[..., Any]) -> Callable[..., Any]:
    # Older releases have one cache for each code object, whose entries only their own backend can hit.
    has_regions = "isolate_recompiles" in inspect.signature(torch.compile).parameters
    region: dict[str, Any] = {"isolate_recompiles": True} if has_regions else {}
    compiled = torch.compile(model, backend=backend, dynamic=True, **region)
    shapes_seen: Any = collections.defaultdict(pgo.CodeState)

    def run(*args: Any, **kwargs: Any) -> Any:
        # Dynamo makes a dimension dynamic once it has seen two values of it, under any backend.
        users_shapes, pgo._CODE_STATE = pgo._CODE_STATE, shapes_seen
        try:
            return compiled(*args, **kwargs)
        finally:
            pgo._CODE_STATE = users_shapes

    return run
