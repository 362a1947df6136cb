"""A folder of built files, each named by a hash of everything that went into it."""

from __future__ import annotations

import atexit
import errno
import functools
import hashlib
import os
import shutil
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

from latebind.lowering.errors import SetupError

_DIGEST_SIZE = hashlib.sha256().digest_size
_ADVICE = "Set LATEBIND_CACHE_DIR to a folder that has room and is not mounted noexec."
# The folders that a build has failed to write to, which this process then only reads.
_unusable: set[Path] = set()


def key_of(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode(errors="surrogatepass")).hexdigest()[:32]


def folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "latebind"
    chosen = Path(os.environ.get("LATEBIND_CACHE_DIR") or default).absolute()
    try:
        chosen.mkdir(parents=True, exist_ok=True, mode=0o700)
    except OSError as error:
        return _instead_of(chosen, error.strerror)
    return chosen if os.access(chosen, os.W_OK) else _instead_of(chosen, os.strerror(errno.EACCES))


@functools.cache
def _instead_of(wanted: Path, reason: str) -> Path:
    warnings.warn(
        f"latebind cannot write to {wanted} ({reason}), so compiled code will not be kept. {_ADVICE}",
        stacklevel=1,
    )
    return _temporary_folder()


@functools.cache
def _temporary_folder() -> Path:
    try:
        path, owner = tempfile.mkdtemp(prefix="latebind-"), os.getpid()
    except OSError as error:
        raise SetupError(f"latebind has no folder to build code in: {error}", advice=_ADVICE) from None

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:  # not a forked child
            shutil.rmtree(path, ignore_errors=True)

    return Path(path)


def cached(name: str, build: Callable[[Path], object]) -> Path:
    """The file `name`, which `build` writes if it is missing or damaged.

    An entry ends with its own digest, which linkers and loaders ignore. It appears by one rename,
    so processes that race to build it all get a whole file.
    """
    entry = folder() / name
    if _is_intact(entry):
        return entry
    if entry.parent not in _unusable:
        try:
            return _add(entry, build)
        except OSError as error:
            _unusable.add(entry.parent)
            _instead_of(entry.parent, error.strerror)
    spare = _temporary_folder() / name
    try:
        return spare if _is_intact(spare) else _add(spare, build)
    except OSError as error:
        problem = f"latebind can write neither to {entry.parent} nor to {spare.parent}: {error.strerror}."
        raise SetupError(problem, advice=f"{_ADVICE} The compiler also needs room in TMPDIR.") from None


def loadable(entry: Path) -> Path:
    """A library that this process may run: `entry`, or a copy if its folder is mounted noexec."""
    if not _is_noexec(entry.parent):
        return entry
    copy = _temporary_folder() / entry.name
    if _is_noexec(copy.parent):
        problem = f"latebind cannot run compiled code from {entry.parent}, which is mounted noexec."
        raise SetupError(problem, advice=_ADVICE)
    try:
        if not _is_intact(copy):
            _add(copy, lambda built: built.write_bytes(entry.read_bytes()[:-_DIGEST_SIZE]))
    except OSError as error:
        problem = f"{entry.parent} is mounted noexec, and latebind cannot copy its code from there: {error}"
        raise SetupError(problem, advice=_ADVICE) from None
    return copy


def _is_noexec(path: Path) -> bool:
    return hasattr(os, "ST_NOEXEC") and bool(os.statvfs(path).f_flag & os.ST_NOEXEC)


def _add(entry: Path, build: Callable[[Path], object]) -> Path:
    with tempfile.TemporaryDirectory(dir=entry.parent, prefix="building-") as workshop:
        built = Path(workshop) / entry.name
        build(built)
        contents = built.read_bytes()
        built.write_bytes(contents + _digest(entry.name, contents))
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
