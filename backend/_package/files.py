"""Reads either kind of file, told apart by its contents."""

from __future__ import annotations

import os

from latebind._mobile import pte
from latebind._package import container


def read(path: str | os.PathLike[str]) -> container.Container:
    """Checks the file, and runs none of its code."""
    return pte.read(path) if pte.is_pte(path) else container.read(path)
