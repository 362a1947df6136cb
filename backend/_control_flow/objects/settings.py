"""The process's own settings, which no object of the program holds."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import torch


def _set_environment(variables: dict[str, str]) -> None:
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables)


# By the name that an error gives each: how to read it, and how to set it.
_SETTINGS: dict[str, tuple[Callable[[], Any], Callable[[Any], Any]]] = {
    "os.environ": (os.environ.copy, _set_environment),
    "the default dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "autocast": (lambda: torch.is_autocast_enabled("cpu"), lambda on: torch.set_autocast_enabled("cpu", on)),
}


class Settings:
    """Their values when this was made."""

    def __init__(self) -> None:
        self._before = {name: read() for name, (read, _) in _SETTINGS.items()}

    def restore(self) -> list[str]:
        """Returns the names of those that had changed."""
        changed = [name for name, (read, _) in _SETTINGS.items() if read() != self._before[name]]
        for name in changed:
            _SETTINGS[name][1](self._before[name])
        return changed
