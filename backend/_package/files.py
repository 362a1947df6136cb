"""Reads either kind of file, told apart by its contents."""

from __future__ import annotations

import os
from pathlib import Path

from latebind._mobile import pte
from latebind._package import container


def read(path: str | os.PathLike[str]) -> container.Container:
    """Checks the file, and runs none of its code."""
    return pte.read(path) if pte.is_pte(path) else container.read(path)


def parts_of(path: Path) -> list[Path]:
    """The files that loading it may read."""
    if not pte.is_pte(path):
        return [path]
    file = pte.read(path)
    with container.reading(path):
        return [path, *pte.libraries_of(path, file.manifest["delegate"])]
