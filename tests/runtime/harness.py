"""Builds C++ against the runtime's headers and calls it on tensors."""

import atexit
import contextlib
import ctypes
import functools
import mmap
import os
import random
import re
import shutil
import struct
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
import torch.nn.functional as F

from latebind.runtime_ext.libraries import blas_path, xnnpack_path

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
FLOATS = [torch.float32, torch.float64]
_MAY_USE_XNNPACK = ("matmul", "matmul_xnnpack", "convolution", "convolution_xnnpack")
WEIGHT_CACHE = """
extern "C" WeightCache* new_cache() { return new WeightCache; }
extern "C" void delete_cache(WeightCache* cache) { delete cache; }
"""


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
def _kernel_object(name: str, *flags: str) -> Path:
    output = _workspace() / f"{name}{len(flags)}.o"
    return _compile(output, "-march=native", *flags, "-c", RUNTIME / f"src/kernels/{name}.cpp")


def _kernels_behind(source: str, seen: set[str]) -> Iterator[str]:
    for name in re.findall(r'#include "latebind/(.+)\.h"', source):
        if name not in seen:
            seen.add(name)
            yield from _kernels_behind((RUNTIME / f"include/latebind/{name}.h").read_text(), seen)
            if (definition := RUNTIME / f"src/kernels/{Path(name).name}.cpp").exists():
                yield definition.stem
                yield from _kernels_behind(definition.read_text(), seen)


def build(source: str, native: bool = True, floats_in_xnnpack: bool = False) -> ctypes.CDLL:
    """Builds for this processor, or for the architecture's baseline, and links the kernels it includes."""
    folder = Path(tempfile.mkdtemp(dir=_workspace()))
    (folder / "test.cpp").write_text(source)
    objects = [
        _kernel_object(name, *["-DLB_FLOATS_IN_XNNPACK=1"] * (floats_in_xnnpack and name in _MAY_USE_XNNPACK))
        for name in _kernels_behind(source, set())
    ]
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


class Kernels:
    """Entry points built on ``host.h``. ``source`` defines the macro ``ENTRY(T)`` for each dtype."""

    def __init__(
        self,
        source: str,
        dtypes: Iterable[torch.dtype],
        libraries: bool = True,
        floats_in_xnnpack: bool = False,
    ) -> None:
        entries = "\n".join(f"ENTRY({CPP_TYPES[dtype]})" for dtype in dtypes)
        self.library = build(f'#include "host.h"\n{source}\n{entries}', floats_in_xnnpack=floats_in_xnnpack)
        if libraries:
            xnnpack = ctypes.CDLL(str(xnnpack_path()), os.RTLD_LOCAL | os.RTLD_DEEPBIND)
            blas = ctypes.CDLL(str(blas_path()), os.RTLD_LOCAL | os.RTLD_NOLOAD)
            self.library.set_libraries(ctypes.c_void_p(xnnpack._handle), ctypes.c_void_p(blas._handle))

    def call(self, name: str, dtype: torch.dtype, *arguments: object, threads: int = 3) -> None:
        function = self.library[f"{name}_{CPP_TYPES[dtype]}"]
        function.restype = ctypes.c_char_p
        self.library.set_threads(argument(threads))
        if message := function(*map(argument, arguments)):
            raise RuntimeError(message.decode())

    @contextlib.contextmanager
    def weight_cache(self) -> Iterator[ctypes.c_void_p]:
        """For sources that include ``WEIGHT_CACHE``."""
        self.library.new_cache.restype = ctypes.c_void_p
        cache = ctypes.c_void_p(self.library.new_cache())
        yield cache
        self.library.delete_cache(cache)


def integers(*shape: int, dtype: torch.dtype) -> torch.Tensor:
    """Small whole numbers, whose sums of products are exact in any order."""
    return torch.randint(-8, 9, shape, dtype=dtype)


def blank(*shape: int, dtype: torch.dtype) -> torch.Tensor:
    """A fenced result, filled with NaN so that an element left unwritten shows."""
    return fenced(torch.full(shape, torch.nan, dtype=dtype))


class Epilogue:
    """Random steps for a result of this shape, whose last dimension is contiguous. Pass it `.fields`."""

    ACTIVATIONS = (lambda x: x, lambda x: x.clamp(-30, 50), F.gelu, F.silu)  # as ``lb::Activation`` has them

    def __init__(self, *shape: int) -> None:
        self.activation = random.randrange(len(self.ACTIVATIONS))
        self.operands = [
            fenced(integers(*each, dtype=torch.float32) / 4) if random.random() < 0.7 else None
            for each in (shape[-1:], shape[-1:], shape)
        ]
        addresses = (0 if x is None else x.data_ptr() for x in self.operands)
        self.fields = struct.pack("3Piff4x", *addresses, self.activation, -30, 50)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        for operand, step in zip(self.operands, (torch.mul, torch.add, torch.add), strict=True):
            x = x if operand is None else step(x, operand)
        return self.ACTIVATIONS[self.activation](x)


def assert_near(actual: torch.Tensor, exact: torch.Tensor) -> None:
    """Within a few roundings of the largest value of a float64 or complex128 reference."""
    scale = exact.nan_to_num(0, 0, 0).abs().max().item() if exact.numel() else 0
    tolerance = 16 * torch.finfo(actual.dtype).eps * max(scale, 1)
    torch.testing.assert_close(actual.to(exact.dtype), exact, rtol=0, atol=tolerance, equal_nan=True)
