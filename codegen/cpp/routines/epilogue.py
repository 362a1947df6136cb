"""The `lb::Epilogue` that ends a matmul or a convolution."""

from __future__ import annotations

from typing import Any

import torch

from latebind.codegen.cpp.routines.registry import Host, optional


def epilogue_argument(host: Host, steps: dict[str, Any] | None) -> list[str]:
    """The last argument of the call, or none."""
    if steps is None:
        return []
    fields = [optional(host, steps.get(name)) for name in ("scale", "shift", "residual")]
    if "activation" in steps:
        fields.append(f"Activation::k{steps['activation'].title()}")
    fields += [host.number(limit, torch.float32) for limit in steps.get("limits", ())]
    return [f"Epilogue{{{', '.join(fields)}}}"]
