"""`latebind.load`: from a file to a function, through the Python host that the file carries."""

from __future__ import annotations

import ctypes
import functools
import os
import platform
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn, Self

import torch

from latebind import _kernel_events
from latebind._mobile import pte, running
from latebind._package import checks, first_host
from latebind._package.container import Container, Json, methods_of, reading
from latebind._package.contexts import Context, Run, by_reopening
from latebind._package.convention import Convention
from latebind._package.files import read
from latebind._package.native import architecture_of, open_library
from latebind._torch_private.allocation import empty_strided_cpu
from latebind._torch_private.tensor_kinds import may_have_tangents
from latebind._windows import window
from latebind.runtime_ext import libraries

# In the order of `lb_dtype`.
_DTYPES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 complex128"
# What a `Package` has besides the model's methods.
RESERVED_NAMES = ("cancel", "context", "level", "reset", "run_flat", "signature")


class Method:
    """One entry point of a loaded file, called like the function that was exported."""

    def __init__(self, described: Json, run: Run) -> None:
        self.signature, self._convention = described["signature"], Convention(described["convention"])
        self._mutated = [n for n, each in enumerate(self.signature["inputs"]) if each["mutated"]]
        self._direct_count = -1 if self._mutated else self._convention.direct_count
        self._result = self._convention.result
        self._state = [each["name"] for each in described["weights"] if each["state"]]
        self._run = run

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if len(args) == self._direct_count and not kwargs and not may_have_tangents():
            return self._result(self._run(*args), ())
        flat, jagged = self._convention.inputs(args, kwargs)
        return self._result(self.run_flat(*flat), jagged)

    def run_flat(self, *inputs: Any) -> list[Any]:
        """From the inputs of `signature` to its outputs, as the C API runs a package."""
        if may_have_tangents():  # The hosts cannot see them.
            for each, value in zip(self.signature["inputs"], inputs, strict=False):
                if isinstance(value, torch.Tensor):
                    checks.require_dense(value, each["name"])
        for position in self._mutated:
            if position < len(inputs):
                checks.require_untracked(inputs[position], self.signature["inputs"][position]["name"])
        outputs = self._run(*inputs)
        for position in self._mutated:
            if isinstance(inputs[position], torch.Tensor):
                torch.autograd.graph.increment_version(inputs[position])
        return outputs

    def __copy__(self) -> Self:
        if self._state:
            raise TypeError(
                f"cannot copy a loaded package that has state ({', '.join(self._state)}), since the two"
                " would share it. Call `context()` for one with state of its own."
            )
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __deepcopy__(self, memo: object) -> Self:
        return self.__copy__()

    def __reduce__(self) -> NoReturn:
        raise TypeError("cannot pickle a loaded package. Pass its path, and call latebind.load on that.")

    def __repr__(self) -> str:
        return f"<latebind package ({self._convention})>"


class Package(Method):
    """A loaded file with a context of its own. Calling it calls the first method; named ones are attributes.

    `level` names the code that was chosen for this machine, such as "x86-64-v3" or "sm_90".
    """

    def __init__(self, manifest: Json, new_context: Callable[[], Context], level: str) -> None:
        self._manifest, self._new_context, self.level = manifest, new_context, level
        self._context = new_context()
        super().__init__(manifest, self._context.methods[0])
        for described, run in zip(methods_of(manifest), self._context.methods, strict=True):
            if "name" in described:
                setattr(self, described["name"], method := Method(described, run))
                self._state += [name for name in method._state if name not in self._state]

    def context(self) -> Package:
        """Another package on the same weights, whose state starts as it was packaged."""
        return Package(self._manifest, self._new_context, self.level)

    def reset(self) -> None:
        """Puts the state back as it was packaged."""
        self._context.reset()

    def cancel(self) -> None:
        """For another thread. Each running call of this context raises RuntimeError at a loop's next step."""
        self._context.cancel()


def load(path: str | os.PathLike[str]) -> Package:
    """Loads a file that `latebind.package` or `latebind.to_executorch` wrote.

    It holds native code, or has it in the library beside it, so load only what you trust. Raises
    `PackageError`, before any of that code runs, if it is damaged, too new or for another machine.
    """
    file = read(path)
    with reading(path):
        if isinstance(file, pte.File):
            if (
                "library_fingerprint" in file.manifest["delegate"]
            ):  # Otherwise the user has built its library.
                _check_architecture(file)
            new_context = running.Model(file, Path(path).absolute()).new_context
            return Package(file.manifest, new_context, file.manifest["delegate"]["level"])
        if file.manifest["target"] == "sources":
            raise RuntimeError("it holds only weights, for the library that the sources beside it build")
        opened = (_open_cuda if file.manifest["target"] == "cuda" else _open_native)(file)
        return Package(file.manifest, *opened)


def _open_cuda(file: Container) -> tuple[Callable[[], Context], str]:
    from latebind._package.cuda_instance import CudaInstance  # It needs Triton.

    unused = [CudaInstance(file)]

    def open_method() -> Run:
        return unused.pop() if unused else CudaInstance(file)

    return functools.partial(by_reopening, open_method, "a CUDA package"), unused[0].level


def _check_architecture(file: Container) -> None:
    if (built_for := file.manifest["architecture"]) != platform.machine():
        raise RuntimeError(
            f"it was built for the {built_for} architecture, but this machine's is {platform.machine()}"
        )


def _open_native(file: Container) -> tuple[Callable[[], Context], str]:
    _check_architecture(file)
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        raise RuntimeError("it needs Python's stable ABI, which a free-threaded build does not have")
    for each in (*file.manifest["code"], *file.manifest["libraries"]):  # An older file's host does not check.
        if architecture_of(file.blob(each["data"])) is None:
            raise RuntimeError("its manifest is malformed (a library is truncated)")
    if "python_host_version" not in file.manifest:
        return first_host.contexts_of(file, functools.partial(_open, function="latebind_open"))
    new_context, level = _open(file, "latebind_open_contexts")
    return lambda: Context(*new_context()), level


def _open(file: Container, function: str) -> tuple[Any, str]:
    helpers = {
        "dtypes": tuple(getattr(torch, name) for name in _DTYPES.split()),
        "allocate": empty_strided_cpu,
        "window": window,
        "thread_count": torch.get_num_threads,
        "libtorch": os.fsencode(libraries.blas_path() or "libtorch_cpu.so"),
        "tensor_type": torch.Tensor,
        "strided": torch.strided,
        "resolve": checks.resolve,
        "marks": _kernel_events.FOR_HOSTS,
    }
    address = ctypes.addressof(ctypes.c_char.from_buffer(file.memory))
    host = _host(bytes(file.blob(file.manifest["python_host"])))
    parameters = ctypes.py_object, ctypes.c_void_p, ctypes.c_size_t, ctypes.py_object
    open_file = ctypes.PYFUNCTYPE(ctypes.py_object, *parameters)((function, host))
    return open_file(file.memory, address, len(file.memory), helpers)


@functools.cache
def _host(code: bytes) -> ctypes.CDLL:
    return open_library(code, "latebind-host", ctypes.PyDLL)
