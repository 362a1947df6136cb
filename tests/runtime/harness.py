"""Builds C++ against the runtime's headers and calls it on tensors."""

import atexit
import ctypes
import functools
import mmap
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import torch

RUNTIME = Path(__file__).parents[2] / "runtime_ext"
FLAGS = ["-std=c++17", "-O2", "-fPIC", "-fwrapv", "-fno-math-errno", "-ffp-contract=off", "-Wall", "-Werror"]
CPP_TYPES = {
    torch.bool: "bool",
    torch.uint8: "u8",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
    torch.float64: "f64",
}


@functools.cache
def _workspace() -> Path:
    folder = tempfile.mkdtemp(prefix="latebind-runtime-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def _compile(output: Path, *arguments: str | Path) -> Path:
    includes = [f"-I{RUNTIME / 'include'}", f"-I{Path(__file__).parent}"]
    command = [os.environ.get("CXX", "g++"), *FLAGS, *includes, *map(str, arguments), "-o", str(output)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[:6000]
    return output


@functools.cache
def _kernel_object(name: str) -> Path:
    return _compile(_workspace() / f"{name}.o", "-march=native", "-c", RUNTIME / f"src/kernels/{name}.cpp")


def build(source: str, kernels: tuple[str, ...] = (), native: bool = True) -> ctypes.CDLL:
    """Builds for this processor, or for the architecture's baseline, and links the named kernels."""
    folder = Path(tempfile.mkdtemp(dir=_workspace()))
    (folder / "test.cpp").write_text(source)
    objects = [_kernel_object(name) for name in kernels]
    target = ["-march=native"] if native else []
    return ctypes.CDLL(str(_compile(folder / "test.so", *target, "-shared", folder / "test.cpp", *objects)))


def argument(value: object) -> object:
    """A tensor as its address, an int as i64, a float as f64."""
    if isinstance(value, torch.Tensor):
        return ctypes.c_void_p(value.data_ptr())
    if isinstance(value, int):
        return ctypes.c_int64(value)
    return ctypes.c_double(value) if isinstance(value, float) else value


def view(tensor: torch.Tensor) -> ctypes.Array[ctypes.c_int64]:
    """What C++ receives as a reference to an ``lb::View``."""
    fields = [tensor.data_ptr(), *tensor.shape, *tensor.stride()]
    return (ctypes.c_int64 * len(fields))(*fields)


def fenced(tensor: torch.Tensor) -> torch.Tensor:
    """A copy with the same strides whose last element is followed by a page that cannot be touched."""
    if tensor.numel() == 0:
        return tensor
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    size = span * tensor.element_size()
    usable = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = mmap.mmap(-1, usable + mmap.PAGESIZE)
    flat = torch.frombuffer(pages, dtype=tensor.dtype, count=span, offset=usable - size)
    fence = ctypes.c_void_p(flat.data_ptr() + size)
    assert ctypes.CDLL(None).mprotect(fence, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    flat.copy_(tensor.detach().as_strided((span,), (1,)))
    return flat.as_strided(tensor.shape, tensor.stride())
