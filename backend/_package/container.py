"""Reads and writes the .lbp file: a header, a manifest and blobs. docs/packages.md specifies it."""

from __future__ import annotations

import contextlib
import errno
import json
import mmap
import os
import secrets
import stat
import struct
import zlib
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

MAGIC = b"\x89LBP\r\n\x1a\n"
FORMAT_VERSION = 2
_ALIGNMENT = 64
# The magic, the format version and the checksum; then the sizes of the file and of the manifest.
_IDENTITY, _SIZES = struct.Struct("<8sII"), struct.Struct("<QQ")
_HEADER_SIZE = _IDENTITY.size + _SIZES.size

Json = dict[str, Any]


class PackageError(RuntimeError):
    """A file that cannot be loaded: damaged, too new, or built for another machine."""

    def __init__(self, problem: object, path: str | os.PathLike[str] | None = None) -> None:
        super().__init__(problem if path is None else f"cannot load {os.fspath(path)}: {problem}")


@contextlib.contextmanager
def reading(path: str | os.PathLike[str]) -> Iterator[None]:
    """Blames the file for what goes wrong while its manifest is followed."""
    try:
        yield
    except (RuntimeError, OSError, ImportError) as error:
        raise PackageError(error, path) from None
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise PackageError(f"its manifest is malformed ({error!r})", path) from error


def _padding(size: int) -> bytes:
    return bytes(-size % _ALIGNMENT)


class Blobs:
    """The binary parts of a file that is yet to be written."""

    def __init__(self) -> None:
        self.pieces: list[bytes | memoryview] = []
        self.size = 0
        # Numbers the tensors of the state that vary in size. An empty one has no blob to tell it by.
        self.slots: dict[int, int] = {}
        self._by_key: dict[Hashable, Json] = {}

    def add_once(self, key: Hashable, data: bytes | memoryview) -> Json:
        if key not in self._by_key:
            self._by_key[key] = self.add(data)
        return self._by_key[key]

    def add(self, data: bytes | memoryview) -> Json:
        """Returns how the manifest refers to it."""
        place = {"offset": self.size, "size": len(data)}
        if data:  # An empty tensor's address is null, which zlib takes as the start of a new checksum.
            self.pieces += [data, _padding(len(data))]
            self.size += len(data) + len(self.pieces[-1])
        return place


def write(path: Path, manifest: Json, blobs: Blobs) -> None:
    pieces = serialise(manifest, blobs)
    with replacing(path) as file:
        file.writelines(pieces)


def serialise(manifest: Json, blobs: Blobs) -> list[bytes | memoryview]:
    """The file in pieces, so that no weight is copied."""
    text = json.dumps(manifest, ensure_ascii=False, separators=(",", ":")).encode(errors="backslashreplace")
    # The zeros at the end are for kernels that read past the last blob.
    body = [text, _padding(_HEADER_SIZE + len(text)), *blobs.pieces, bytes(_ALIGNMENT)]
    checked = [_SIZES.pack(_HEADER_SIZE + sum(map(len, body)), len(text)), *body]
    checksum = 0
    for piece in checked:
        checksum = zlib.crc32(piece, checksum)
    version = 2 if blobs.slots else 1  # the oldest that can hold it
    return [_IDENTITY.pack(MAGIC, version, checksum), *checked]


def methods_of(manifest: Json) -> list[Json]:
    """The manifest itself describes the first."""
    return [manifest, *manifest.get("methods", ())]


def check_replaceable(path: Path) -> None:
    """Renaming would remove a device, a pipe or a loop of links."""
    with contextlib.suppress(FileNotFoundError):
        if not stat.S_ISREG(path.stat().st_mode):
            raise OSError(errno.EEXIST, "Not a regular file", os.fspath(path))


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole, and is removed otherwise."""
    check_replaceable(path)
    destination = Path(os.path.realpath(path))
    partial = destination.with_name(f".latebind-{secrets.token_hex(8)}.partial")
    try:
        with partial.open("xb") as file:
            yield file
            if not file.closed:
                finish(file)
        partial.replace(destination)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def finish(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())
    file.close()


def write_together(files: Mapping[Path, Sequence[bytes | memoryview]]) -> None:
    """No file is replaced until all are written, and the first is replaced last."""
    folders = sorted({folder for path in files for folder in path.parents if not folder.is_dir()})
    try:
        for folder in folders:
            folder.mkdir(exist_ok=True)
        with contextlib.ExitStack() as staged:
            for path, pieces in files.items():
                file = staged.enter_context(replacing(path))
                file.writelines(pieces)
                finish(file)
    except BaseException:
        for folder in reversed(folders):
            with contextlib.suppress(OSError):
                folder.rmdir()
        raise


@dataclass(frozen=True)
class Container:
    """A checked file. Its memory is a private copy, so nothing that happens to the file reaches it."""

    memory: mmap.mmap | memoryview
    version: int
    manifest: Json
    blobs_start: int

    def blob(self, place: Json) -> memoryview:
        start = self.blobs_start + place["offset"]
        return memoryview(self.memory)[start : start + place["size"]]


def read(path: str | os.PathLike[str]) -> Container:
    """Runs none of the file's code."""
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        if problem := _header_problem(file.read(_HEADER_SIZE), size):
            raise PackageError(problem, path)
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        file.seek(0)
        file.readinto(memory)
    return parse(memory, path)


def parse(memory: mmap.mmap | memoryview, path: str | os.PathLike[str]) -> Container:
    if problem := _header_problem(bytes(memory[:_HEADER_SIZE]), len(memory)):
        raise PackageError(problem, path)
    _, version, checksum = _IDENTITY.unpack_from(memory)
    if zlib.crc32(memoryview(memory)[_IDENTITY.size :]) != checksum:
        raise PackageError("it is damaged or was altered: its checksum does not match", path)
    end = _HEADER_SIZE + _SIZES.unpack_from(memory, _IDENTITY.size)[1]
    try:
        manifest = json.loads(bytes(memory[_HEADER_SIZE:end]))
    except (ValueError, RecursionError):
        raise PackageError("its manifest is not JSON", path) from None
    return Container(memory, version, manifest, end + len(_padding(end)))


def _header_problem(header: bytes, size: int) -> str | None:
    if not header or not MAGIC.startswith(header[: len(MAGIC)]):
        return "it is not a latebind package"
    if len(header) < _HEADER_SIZE:
        return f"it is truncated, to {size} bytes"
    version, expected = _IDENTITY.unpack_from(header)[1], _SIZES.unpack_from(header, _IDENTITY.size)[0]
    if version > FORMAT_VERSION:
        return f"it has format version {version}, newer than the {FORMAT_VERSION} that this latebind reads"
    if version == 0:
        return "it is damaged: its format version is 0"
    return None if size == expected else f"it is truncated or damaged: it has {size} bytes, not {expected}"
