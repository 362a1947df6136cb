"""Runs a latebind package on NumPy arrays, with no PyTorch. `latebind runtime` writes it and its library.

    run = latebind_runtime.load("model.lbp")
    boxes, scores = run(image)

Arguments and results are flat, as they are in C. NumPy has no bfloat16, so that travels as float32.
"""

from __future__ import annotations

import ctypes
import functools
import os
import weakref
from ctypes import POINTER, byref, c_char_p, c_int32, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import numpy as np

__all__ = ["Package", "PackageError", "load"]

# In the order of `lbp_dtype`.
_NAMES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 complex128"
_DTYPES = tuple(_NAMES.split())
_BFLOAT16, _MAX_RANK = _DTYPES.index("bfloat16"), 16


class PackageError(RuntimeError):
    """A file that cannot be loaded: damaged, too new, or built for another machine."""


# By `lbp_status`.
_ERRORS = {1: PackageError, 2: ValueError, 4: MemoryError}
_LAYOUT = (("dtype", c_int32), ("rank", c_int32), ("sizes", c_int64 * _MAX_RANK))


class _Tensor(ctypes.Structure):
    _fields_ = (("data", c_void_p), *_LAYOUT, ("strides", POINTER(c_int64)))


class _Parameter(ctypes.Structure):
    _fields_ = (("name", c_char_p), *_LAYOUT, ("is_mutated", c_int32))


class _Signature(ctypes.Structure):
    _fields_ = (("input_count", c_int32), ("output_count", c_int32), ("inputs", POINTER(_Parameter)))


class _Results(ctypes.Structure):
    _fields_ = (("count", c_int32), ("tensors", POINTER(_Tensor)))


# For each function: its result, and then its parameters.
_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "load": (c_int32, c_char_p, c_int32, c_void_p),
    "load_memory": (c_int32, c_char_p, c_size_t, c_int32, c_void_p),
    "method_name": (c_char_p, c_void_p, c_int32),
    "describe_method": (POINTER(_Signature), c_void_p, c_char_p),
    "new_context": (c_int32, c_void_p, c_void_p),
    "call": (c_int32, c_void_p, c_char_p, c_void_p, c_int32, c_void_p),
    "last_error": (c_char_p,),
    **dict.fromkeys(("reset", "cancel", "free_results", "free_context", "free"), (None, c_void_p)),
}


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(str(Path(__file__).resolve().parents[1] / "lib" / "liblatebind.so"))
    for name, (result, *parameters) in _FUNCTIONS.items():
        function = getattr(library, f"lbp_{name}")
        function.restype, function.argtypes = result, parameters
    return library


def _check(status: int) -> None:
    if status:
        raise _ERRORS.get(status, RuntimeError)(_library().lbp_last_error().decode(errors="replace"))


class _Weights:
    def __init__(self, handle: c_void_p) -> None:
        self.handle = handle
        weakref.finalize(
            self, _library().lbp_free, handle
        ).atexit = False  # A thread may still be running it.


def _free_context(context: c_void_p, _kept_until_now: _Weights) -> None:
    _library().lbp_free_context(context)


class Package:
    """A loaded file with a context of its own. Calling it calls the first method; all are attributes."""

    def __init__(self, weights: _Weights) -> None:
        self._weights, self._context = weights, c_void_p()
        _check(_library().lbp_new_context(weights.handle, byref(self._context)))
        weakref.finalize(self, _free_context, self._context, weights).atexit = False

    def __call__(self, *args: Any) -> Any:
        """The result, or a tuple of them if there are several."""
        return self._call(None, *args)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not _library().lbp_describe_method(self._weights.handle, name.encode()):
            raise AttributeError(f"the package has no method {name!r}")
        return functools.partial(self._call, name.encode())

    def context(self) -> Package:
        """Another package on the same weights, whose state starts as it was packaged."""
        return Package(self._weights)

    def reset(self) -> None:
        _library().lbp_reset(self._context)

    def cancel(self) -> None:
        """For another thread. Each running call of this context raises RuntimeError at a loop's next step."""
        _library().lbp_cancel(self._context)

    def _call(self, method: bytes | None, *args: Any) -> Any:
        signature = _library().lbp_describe_method(self._weights.handle, method).contents
        if len(args) != signature.input_count:
            raise TypeError(f"expected {signature.input_count} inputs, but got {len(args)}")
        arrays = [_as_array(value, signature.inputs[n]) for n, value in enumerate(args)]
        inputs = (_Tensor * len(args))(
            *(_described(x, signature.inputs[n].dtype) for n, x in enumerate(arrays))
        )
        results = POINTER(_Results)()
        _check(_library().lbp_call(self._context, method, inputs, len(args), byref(results)))
        try:
            outputs = tuple(map(_copied, results.contents.tensors[: results.contents.count]))
        finally:
            _library().lbp_free_results(results)
        return outputs[0] if len(outputs) == 1 else outputs or None


def _as_array(value: Any, parameter: _Parameter) -> np.ndarray:
    """In native byte order, with strides that are whole elements and not negative."""
    array, name = np.asarray(value), parameter.name.decode()
    wanted = "float32" if parameter.dtype == _BFLOAT16 else _DTYPES[parameter.dtype]
    if array.dtype.name != wanted or array.ndim != parameter.rank:
        expected, got = f"{wanted} of rank {parameter.rank}", f"{array.dtype.name} of rank {array.ndim}"
        raise ValueError(f"argument {name!r}: expected {expected}, but got {got}")
    if parameter.dtype == _BFLOAT16:  # To the nearest, with ties to even.
        bits = array.astype(np.float32).view(np.uint32).astype(np.uint64)
        array = np.where(np.isnan(array), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)
    if not array.dtype.isnative or any(step < 0 or step % array.itemsize for step in array.strides):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    if parameter.is_mutated and not (array is value and array.flags.writeable):
        raise ValueError(f"argument {name!r}: expected an array that the model can write to")
    return array


def _described(array: np.ndarray, dtype: int) -> _Tensor:
    strides = (c_int64 * _MAX_RANK)(*(step // array.itemsize for step in array.strides))
    return _Tensor(array.ctypes.data, dtype, array.ndim, array.shape, strides)


def _copied(tensor: _Tensor) -> np.ndarray:
    array = np.empty(tensor.sizes[: tensor.rank], _DTYPES[tensor.dtype].replace("bfloat16", "uint16"))
    ctypes.memmove(array.ctypes.data, tensor.data, array.nbytes)
    return (
        np.asarray(array.astype(np.uint32) << np.uint32(16)).view(np.float32)
        if tensor.dtype == _BFLOAT16
        else array
    )


def load(file: str | os.PathLike[str] | bytes, threads: int = 0) -> Package:
    """From a path, or from the file's bytes. A package is native code, so load only what you trust."""
    handle = c_void_p()
    if isinstance(file, bytes):
        _check(_library().lbp_load_memory(file, len(file), threads, byref(handle)))
    else:
        _check(_library().lbp_load(os.fsencode(file), threads, byref(handle)))
    return Package(_Weights(handle))
