"""The C++ runtime that generated code is built with, and the hosts that load and run it."""

from pathlib import Path

INCLUDE = Path(__file__).parent / "include"
KERNELS = Path(__file__).parent / "src" / "kernels"
PYTHON_HOST = Path(__file__).parent / "src" / "python" / "host.cpp"
