"""The C++ runtime that generated code is built with, and the hosts that load and run it."""

from pathlib import Path

from latebind.runtime_ext.libraries import eigen_folder

INCLUDE = Path(__file__).parent / "include"
SOURCES = Path(__file__).parent / "src"
KERNELS = SOURCES / "kernels"
PYTHON_HOST = SOURCES / "python" / "host.cpp"
PYTHON_PACKAGE_HOST = SOURCES / "python" / "package_host.cpp"
C_PACKAGE_HOST = SOURCES / "package" / "c_library.cpp"
OLD_LIBSTDCXX = SOURCES / "old_glibc" / "libstdcxx.cpp"
BINDINGS = SOURCES / "sources"
NUMPY_MODULE = Path(__file__).parent / "latebind_runtime.py"
DELEGATE = SOURCES / "executorch" / "backend.cpp"
DELEGATE_PROJECT = SOURCES / "executorch" / "CMakeLists.txt"
C_PACKAGE_HEADER = INCLUDE / "latebind" / "package.h"
DELEGATE_HEADER = INCLUDE / "latebind" / "delegate.h"
# What a toolchain needs to know of the runtime.
FOLDERS = INCLUDE, KERNELS, eigen_folder
