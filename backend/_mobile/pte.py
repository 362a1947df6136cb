"""The layout of a .pte: ExecuTorch's header and flatbuffer, then the delegate's payload as its segment."""

from __future__ import annotations

import os
import struct
import zlib
from dataclasses import dataclass
from pathlib import Path

from latebind._package import container
from latebind._package.container import PackageError

PAYLOAD_VERSIONS = ONE_PROGRAM, NAMED_METHODS = 1, 2
LARGEST_SIZE = 2**31 - 1  # ExecuTorch keeps sizes in 32 bits, and its Python binding cuts larger ones.
# The flatbuffer's root and magic. Then the extended header: its magic and size, the flatbuffer's size,
# and the segments' place and size.
_PREFIX, _EXTENDED = struct.Struct("<I4s"), struct.Struct("<4sIQQQ")
_SEGMENT_ALIGNMENT = 128
_CHECKSUM_SIZE = 4
_DIGEST_SIZE = 32


@dataclass(frozen=True)
class File(container.Container):
    """A checked payload, and the whole file that holds it."""

    whole: bytes


def library_beside(path: Path) -> Path:
    return path.with_name(f"lib{path.stem}.so")


def libraries_of(path: Path, delegate: container.Json) -> list[Path]:
    """Where its library may be: named after it or, if it was renamed, as that was written."""
    return [library_beside(path), path.with_name(delegate["library"])]


def fingerprint(library: bytes) -> container.Json:
    """A library of ours ends with a digest, which tells it from one that was built from the sources."""
    return {"end": library[-_DIGEST_SIZE:].hex(), "checksum": zlib.crc32(library)}


def is_altered(library: bytes, delegate: container.Json) -> bool:
    """Whether it is the library that was written beside the file, but has changed since."""
    written, found = delegate.get("library_fingerprint", {}), fingerprint(library)
    return written.get("end") == found["end"] and written != found


def sources_beside(path: Path) -> Path:
    return path.with_name(f"{path.stem}-sources")


def head(flatbuffer: bytes, payload_size: int) -> bytes:
    """All that precedes the payload. It ends with its own checksum, in padding that ExecuTorch skips."""
    root, magic = _PREFIX.unpack_from(flatbuffer)
    size = len(flatbuffer) + _EXTENDED.size
    start = size + _CHECKSUM_SIZE + -(size + _CHECKSUM_SIZE) % _SEGMENT_ALIGNMENT
    header = _PREFIX.pack(root + _EXTENDED.size, magic)
    header += _EXTENDED.pack(b"eh00", _EXTENDED.size, size, start, payload_size)
    checked = (header + flatbuffer[_PREFIX.size :]).ljust(start - _CHECKSUM_SIZE, b"\0")
    return checked + _checksum(checked)


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(_CHECKSUM_SIZE, "little")


def is_pte(path: str | os.PathLike[str]) -> bool:
    with open(path, "rb") as file:
        return file.read(_PREFIX.size)[4:6] == b"ET"


def read(path: str | os.PathLike[str]) -> File:
    whole = Path(path).read_bytes()
    if len(whole) < _PREFIX.size + _EXTENDED.size:
        raise PackageError(f"it is truncated, to {len(whole)} bytes", path)
    magic, _, _, start, size = _EXTENDED.unpack_from(whole, _PREFIX.size)
    if magic == b"eh00" and start + size > len(whole):
        raise PackageError(f"it is truncated or damaged: it has {len(whole)} bytes, not {start + size}", path)
    if magic != b"eh00" or not whole.startswith(container.MAGIC, start):
        raise PackageError("it is damaged, or is a .pte that latebind.to_executorch did not write", path)
    if _checksum(whole[: start - _CHECKSUM_SIZE]) != whole[start - _CHECKSUM_SIZE : start]:
        raise PackageError("it is damaged or was altered: its checksum does not match", path)
    return File(**vars(container.parse(memoryview(whole)[start:], path)), whole=whole)
