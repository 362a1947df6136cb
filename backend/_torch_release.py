"""Refuses a release of PyTorch that is too old, and tries our hooks on one that is newer than we know."""

from __future__ import annotations

import importlib
import traceback
import warnings
from pathlib import Path

OLDEST, NEWEST = (2, 11), (2, 16)
_TESTED = "{}.{} to {}.{}".format(*OLDEST, *NEWEST)
_ADVICE = 'Install a supported one: pip install "torch=={}.{}.*"'.format(*NEWEST)


class HookError(Exception):
    """Hooks, by the names of their files, that do not work as they should."""

    def __init__(self, hooks: list[str], problem: str) -> None:
        super().__init__(problem)
        self.hooks = hooks


def check(version: str) -> None:
    release = tuple(map(int, version.split(".")[:2]))
    if release < OLDEST:
        raise ImportError(f"latebind supports torch {_TESTED}, but torch {version} is installed.\n{_ADVICE}")
    if release <= NEWEST:
        return
    try:
        importlib.import_module("latebind._self_check").run_once()
    except Exception as error:
        raise ImportError(
            f"latebind does not work with torch {version}, which is newer than it supports ({_TESTED}).\n"
            f"A self-check of its hooks into PyTorch failed, in: {_culprit(error)}.\n"
            f"{error}\n{_ADVICE}"
        ) from error
    warnings.warn(
        f"latebind has been tested with torch {_TESTED}, but torch {version} is installed."
        " Its hooks into PyTorch passed their self-checks, so it goes ahead.",
        stacklevel=1,
    )


def _culprit(error: Exception) -> str:
    """The hooks that a check names, or else the last file of ours that the error came through."""
    if isinstance(error, HookError):
        return ", ".join(error.hooks)
    frames = traceback.walk_tb(error.__traceback__)
    modules = [(frame.f_globals.get("__name__", ""), frame.f_code.co_filename) for frame, _ in frames]
    ours = [Path(file) for name, file in modules if name.startswith("latebind.")]
    hooks = [path for path in ours if "_torch_private" in path.parts and path.stem != "gate"]
    return (hooks or ours)[-1].stem
