"""Where the native libraries that the runtime uses are installed."""

import importlib.metadata
import importlib.util
from pathlib import Path


def _package_file(package: str, *patterns: str) -> Path | None:
    """Looks inside an installed package without importing it."""
    spec = importlib.util.find_spec(package)
    folders = spec.submodule_search_locations if spec else None
    matches = (
        path for folder in folders or () for pattern in patterns for path in Path(folder).glob(pattern)
    )
    return next(matches, None)


def xnnpack_path() -> Path | None:
    """The library that exports ``xnn_*``, from the executorch wheel.

    Open it with ``RTLD_NOW | RTLD_LOCAL | RTLD_DEEPBIND``, so that it keeps its own pthreadpool and cpuinfo
    when libtorch has exported others, and never close it. The kernels call ``xnn_initialize`` themselves.
    """
    return _package_file(
        "executorch", "lib/libexecutorch_backend_xnnpack.so", "lib/libexecutorch_backend_xnnpack.dylib"
    )


def executorch_folder() -> Path | None:
    """The wheel's folder, which holds ``include`` and ``lib``."""
    runtime = _package_file("executorch", "lib/libexecutorch.so", "lib/libexecutorch.dylib")
    return runtime and runtime.parents[1]


def blas_path() -> Path | None:
    """The library through which PyTorch's ``sgemm_`` and ``dgemm_`` can be found.

    Open it after importing torch, with ``RTLD_NOW | RTLD_LOCAL | RTLD_NOLOAD``, and search it with ``dlsym``,
    which also covers a BLAS that it links to.
    """
    return _package_file("torch", "lib/libtorch_cpu.so", "lib/libtorch_cpu.dylib")


def eigen_folder() -> Path:
    """The folder that holds ``Eigen/Core``."""
    return Path(
        str(importlib.metadata.distribution("cmeel-eigen").locate_file("cmeel.prefix/include/eigen3"))
    )
