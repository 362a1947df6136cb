"""Runs kernels on CPU tensors in Triton's interpreter.

Triton decides on import whether its own functions are interpreted, and its interpreter has no
libdevice. Both are made up for here, for the length of one launch.
"""

from __future__ import annotations

import contextlib
import functools
import math
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import triton.language as tl
from triton import JITFunction
from triton.language.extra import libdevice
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle

# The interpreter replaces Triton's functions in the whole process while it runs.
_lock = threading.Lock()


def _lgamma(x: float) -> float:
    try:
        return math.lgamma(x)
    except (ValueError, OverflowError):
        return math.inf


_SAME_NAME = "exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh hypot nextafter fmod trunc rint"
_LIBDEVICE: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _SAME_NAME.split()},
    **{
        f"a{name}": getattr(np, f"arc{name}")
        for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "tan2")
    },
    "erf": np.vectorize(math.erf),
    "erfc": np.vectorize(math.erfc),
    "lgamma": np.vectorize(_lgamma),
    "pow": np.power,
    "sqrt_rn": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
}


def _elementwise(function: Callable[..., Any], *operands: tl.tensor) -> tl.tensor:
    first, last = tl.broadcast(operands[0], operands[-1])
    arrays = [operand.handle.data for operand in (first, last)[: len(operands)]]
    return tl.tensor(TensorHandle(function(*arrays).astype(arrays[0].dtype), first.dtype), first.type)


def _splat(_: InterpreterBuilder, tile_type: Any, scalar: TensorHandle) -> TensorHandle:
    """The interpreter's own gives a comparison of two scalars the dtype of its operands."""
    dtype = tile_type.scalar if scalar.data.dtype == np.bool_ else scalar.dtype.scalar
    return TensorHandle(np.full(tile_type.shape, scalar.data.ravel()[0]), dtype)


def _dot(
    _: InterpreterBuilder, a: TensorHandle, b: TensorHandle, total: TensorHandle, *settings: Any
) -> TensorHandle:
    """The interpreter's own multiplies the bits of a bfloat16."""

    def widened(x: TensorHandle) -> Any:
        return (x.data.astype(np.uint32) << 16).view(np.float32) if x.data.dtype == np.uint16 else x.data

    return TensorHandle(np.matmul(widened(a), widened(b), dtype=np.float32) + total.data, total.dtype.scalar)


@functools.cache
def _interpreted(function: Callable[..., Any]) -> InterpretedFunction:
    # The interpreter takes over the modules that a kernel can see, and Triton's own functions use this one.
    function.__globals__.setdefault("triton_core", tl.core)
    return InterpretedFunction(function)


def _call_device_function(function: Any, *args: Any, **kwargs: Any) -> Any:
    return _rewritten(function.fn)(*args, **kwargs)


@functools.cache
def _rewritten(function: Callable[..., Any]) -> Callable[..., Any]:
    return InterpretedFunction(function).rewrite()


@contextlib.contextmanager
def _replaced(replacements: Sequence[tuple[Any, str, Any]]) -> Iterator[None]:
    originals = [(owner, name, getattr(owner, name)) for owner, name, _ in replacements]
    try:
        for replacement in replacements:
            setattr(*replacement)
        yield
    finally:
        for original in originals:
            setattr(*original)


_REPLACEMENTS = [
    (InterpreterBuilder, "create_splat", _splat),
    (InterpreterBuilder, "create_dot", _dot),
    *((kind, "__call__", _call_device_function) for kind in (JITFunction, InterpretedFunction)),
    *((libdevice, name, functools.partial(_elementwise, function)) for name, function in _LIBDEVICE.items()),
]


def interpret(
    function: Callable[..., Any], grid: Sequence[int], arguments: Sequence[Any], constants: Mapping[str, Any]
) -> None:
    def start(_: Any) -> tuple[int, ...]:
        # This runs once the interpreter has put in its own, which in Triton 3.6 fails with NumPy 2.4.
        tl.tensor.__index__ = lambda scalar: int(scalar.handle.data.item())
        return tuple(grid)

    # NumPy warns of what it computes in masked lanes.
    with _lock, _replaced(_REPLACEMENTS), warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore", RuntimeWarning)
        _interpreted(function)[start](*arguments, **constants)
