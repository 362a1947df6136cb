"""Refuses, when imported, a PyTorch release whose private names latebind has not been tested with."""

from __future__ import annotations

import torch

OLDEST, NEWEST = (2, 11), (2, 16)


def check(version: str) -> None:
    major, minor = version.split(".")[:2]
    if not OLDEST <= (int(major), int(minor)) <= NEWEST:
        oldest, newest = (".".join(map(str, release)) for release in (OLDEST, NEWEST))
        raise ImportError(
            f"latebind supports torch {oldest} to {newest}, but torch {version} is installed.\n"
            "It hooks into private parts of PyTorch, which change with each release.\n"
            f'Install a supported one: pip install "torch=={newest}.*"'
        )


check(torch.__version__)
