"""Checks shared libraries, and loads them from memory so that rewriting a file cannot reach a process."""

from __future__ import annotations

import ctypes
import os
import struct

_MACHINES = {62: "x86_64", 183: "aarch64"}
# Of an ELF header: the magic, the machine, and the place, entry size and length of the table of sections.
_HEADER = struct.Struct("<4s14xH20xQ10xHH")


def open_library(code: bytes, name: str, kind: type[ctypes.CDLL] = ctypes.CDLL) -> ctypes.CDLL:
    """As `open_library` in the runtime does, and under as unique a path."""
    if architecture_of(code) is None:
        raise OSError(f"{name} is truncated or damaged")
    with open(os.memfd_create(name), "wb") as file:
        file.write(code)
        file.flush()
        steps = "".join(".//" if bit == "1" else "./" for bit in f"{os.fstat(file.fileno()).st_ino:b}"[::-1])
        path = f"/proc/self/fd/{steps}{file.fileno()}"
        try:
            return kind(path)
        except OSError as error:
            raise OSError(str(error).replace(path, name)) from None


def architecture_of(code: bytes | memoryview) -> str | None:
    """None unless it is a whole library. Loading a truncated one would end the process."""
    if len(code) < _HEADER.size:
        return None
    magic, machine, start, size, count = _HEADER.unpack_from(code)
    return _MACHINES.get(machine) if magic == b"\x7fELF" and start + size * count <= len(code) else None
