"""Builds a program's C++ and loads it into this process."""

from __future__ import annotations

import functools
import importlib.util
import os
import sys
import sysconfig
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from latebind import _kernel_events, runtime_ext
from latebind._aten_fallback import aten_fallback
from latebind._boundary.frozen import InstancePerModel
from latebind._torch_private.allocation import empty_strided_cpu
from latebind._windows import window
from latebind.codegen.cpp import CppProgram
from latebind.codegen.cpp.syntax import ABI_DTYPES
from latebind.codegen.toolchain import Runtime, Toolchain
from latebind.lowering.errors import SetupError
from latebind.runtime_ext import libraries

# The extension is loaded once in a process.
_hosts: list[ModuleType] = []
_hosts_lock = threading.Lock()


def load(
    code: CppProgram, constants: Sequence[torch.Tensor], frozen_positions: Sequence[int] = ()
) -> Callable[[Sequence[Any]], list[Any]]:
    """A function from the program's arguments to its tensors and numbers. It may pack the frozen ones."""
    toolchain = Toolchain.for_this_machine(Runtime(*runtime_ext.FOLDERS))
    with ThreadPoolExecutor(1) as pool:
        library = pool.submit(toolchain.shared_library, code.source, needs=code.needs)
        host = _host(toolchain)
    fallbacks = tuple(map(aten_fallback, code.fallbacks))
    new_instance = functools.partial(
        host.load, os.fsencode(library.result()), code.input_needs.encode(), tuple(constants), fallbacks
    )
    first = new_instance()  # Its library stays loaded, even if the cache is deleted.
    return InstancePerModel(new_instance, frozen_positions) if frozen_positions else first


def _host(toolchain: Toolchain) -> ModuleType:
    with _hosts_lock:
        if not _hosts:
            _hosts.append(_import_host(build_python_host(toolchain, runtime_ext.PYTHON_HOST)))
        return _hosts[0]


def build_python_host(toolchain: Toolchain, source: Path) -> Path:
    headers = Path(sysconfig.get_path("include"))
    if not (headers / "Python.h").is_file():
        raise SetupError(
            f"latebind needs Python's C headers, but {headers} has no Python.h.",
            advice="Install them (on Debian or Ubuntu: apt install python3-dev).",
        )
    flags = [f"-I{headers}", f'-DPYTHON_ABI="{sysconfig.get_config_var("SOABI")}"']
    # Python's functions are found when it is imported, which Apple's linker has to be told.
    linked = ["-Wl,-undefined,dynamic_lookup"] if sys.platform == "darwin" else []
    return toolchain.shared_library(source.read_text(encoding="utf-8"), flags, runtime_ext.SOURCES, linked)


def _import_host(library: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location("latebind_host", library)
    assert spec is not None
    host = importlib.util.module_from_spec(spec)
    paths = (path and str(path) for path in (libraries.blas_path(), libraries.xnnpack_path()))
    host.configure(
        ABI_DTYPES, empty_strided_cpu, window, torch.get_num_threads, _kernel_events.FOR_HOSTS, *paths
    )
    return host
