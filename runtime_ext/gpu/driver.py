"""Loads and launches compiled kernels through the CUDA driver. Triton's own launcher needs a C compiler."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Mapping, Sequence
from ctypes import byref, c_char_p, c_int, c_int64, c_void_p
from typing import Any

_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8  # of CUfunction_attribute
_DEFAULT_SHARED_LIMIT = 48 << 10


class Driver:
    """For one device, in the context that PyTorch uses."""

    def __init__(self, index: int, library: Any = None) -> None:
        self._library, self._context, device = library or ctypes.CDLL("libcuda.so.1"), c_void_p(), c_int()
        self._call("cuInit", 0)
        self._call("cuDeviceGet", byref(device), index)
        self._call("cuDevicePrimaryCtxRetain", byref(self._context), device)

    def activate(self) -> None:
        """A thread has no context until it has used the device."""
        self._call("cuCtxSetCurrent", self._context)

    def launcher(self, image: bytes, kernel: Mapping[str, Any]) -> Callable[..., None]:
        """A function of the stream, the grid and the arguments. `image` is a cubin, or PTX."""
        module, function = c_void_p(), c_void_p()
        self._call("cuModuleLoadData", byref(module), image)
        self._call("cuModuleGetFunction", byref(function), module, kernel["name"].encode())
        threads, shared, count = kernel["threads"], kernel["shared_bytes"], kernel["parameter_count"]
        if shared > _DEFAULT_SHARED_LIMIT:
            self._call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_SIZE_BYTES, shared)

        def launch(stream: int, grid: Sequence[int], arguments: Sequence[int]) -> None:
            if 0 in grid:
                return
            # Triton adds parameters for scratch memory that these kernels do not use. They stay null.
            values = (c_int64 * count)(*arguments)
            start = ctypes.addressof(values)
            places = (c_void_p * count)(*range(start, start + 8 * count, 8))
            self._call(
                "cuLaunchKernel", function, *grid, threads, 1, 1, shared, c_void_p(stream), places, None
            )

        return launch

    def _call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._library, name)(*arguments):
            text = c_char_p()
            self._library.cuGetErrorString(status, byref(text))
            raise RuntimeError(f"{name} failed: {(text.value or b'%d' % status).decode()}")
