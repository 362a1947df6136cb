"""The files that a project needs to build a program with another toolchain."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from latebind.codegen.toolchain import uses_eigen
from latebind.runtime_ext.libraries import eigen_folder

_EIGEN_MODULES = "Cholesky Core Eigenvalues Geometry Householder Jacobi LU QR SVD misc plugins"


def eigen_files(runtime_files: Sequence[Path]) -> dict[str, bytes]:
    """The headers of the modules that the kernels use, if they use any. Each carries its licence, MPL 2.0."""
    if not uses_eigen(runtime_files):
        return {}
    root, modules = eigen_folder() / "Eigen", _EIGEN_MODULES.split()
    paths = [
        *(root / name for name in modules),
        *(x for name in modules for x in (root / "src" / name).rglob("*")),
    ]
    return {
        f"eigen/{x.relative_to(root.parent).as_posix()}": x.read_bytes() for x in sorted(paths) if x.is_file()
    }
