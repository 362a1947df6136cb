"""An operator that takes subgraphs, under a name by which `torch.export.load` finds it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch._ops import HigherOrderOperator


class RegionOperator(HigherOrderOperator):
    """Calling it runs a Python function, so whatever observes the subgraphs' calls sees them one by one."""

    def __init__(self, name: str, run: Callable[..., Any]) -> None:
        super().__init__(name)
        self._run = run

    def __call__(self, /, *args: Any) -> Any:
        if torch.overrides.has_torch_function(args):
            return torch.overrides.handle_torch_function(self, args, *args)
        return self._run(*args)


def is_region_operator(target: object) -> bool:
    return isinstance(target, HigherOrderOperator)
