"""A folder of built files, each named by a hash of everything that went into it."""

from __future__ import annotations

import atexit
import functools
import hashlib
import os
import shutil
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

_DIGEST_SIZE = hashlib.sha256().digest_size


def key_of(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode(errors="surrogatepass")).hexdigest()[:32]


def folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "latebind"
    chosen = Path(os.environ.get("LATEBIND_CACHE_DIR") or default).absolute()
    try:
        chosen.mkdir(parents=True, exist_ok=True, mode=0o700)
    except OSError:
        return _temporary_folder(chosen)
    return chosen if os.access(chosen, os.W_OK) else _temporary_folder(chosen)


@functools.cache
def _temporary_folder(wanted: Path) -> Path:
    warnings.warn(
        f"latebind cannot write to {wanted}, so compiled code will not be kept. Set LATEBIND_CACHE_DIR.",
        stacklevel=1,
    )
    path, owner = tempfile.mkdtemp(prefix="latebind-"), os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:  # not a forked child
            shutil.rmtree(path, ignore_errors=True)

    return Path(path)


def cached(name: str, build: Callable[[Path], None]) -> Path:
    """The file `name`, which `build` writes if it is missing or damaged.

    An entry ends with its own digest, which linkers and loaders ignore. It appears by one rename,
    so processes that race to build it all get a whole file.
    """
    entry = folder() / name
    if not _is_intact(entry):
        with tempfile.TemporaryDirectory(dir=entry.parent, prefix="building-") as workshop:
            built = Path(workshop) / name
            build(built)
            contents = built.read_bytes()
            built.write_bytes(contents + _digest(name, contents))
            built.replace(entry)
    return entry


def _digest(name: str, contents: bytes) -> bytes:
    return hashlib.sha256(name.encode() + contents).digest()


def _is_intact(entry: Path) -> bool:
    try:
        contents = entry.read_bytes()
    except OSError:
        return False
    return contents[-_DIGEST_SIZE:] == _digest(entry.name, contents[:-_DIGEST_SIZE])
