"""Applies the table's call forms to the code that runs inside it."""

from __future__ import annotations

import types
from collections.abc import Mapping, Sequence
from typing import Any

from torch.overrides import TorchFunctionMode

from latebind._capture.table import CALL_FORMS, Function

_DISPATCH_TESTS = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")


class FormMode(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._opened: list[Function] = []

    def __torch_function__(
        self, func: Function, _: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        for form in CALL_FORMS.get(func, ()):
            with self:  # so that a form can rely on the others
                result = form(*args, **kwargs)
            if result is not NotImplemented:
                return result
        return func(*args, **kwargs)
