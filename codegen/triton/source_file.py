"""Lays out a program's Python module: its imports, its Triton kernels, and the function that runs them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from latebind.codegen.triton import syntax
from latebind.codegen.triton.kernels import KernelText

_RUNTIME = "latebind.runtime_ext.gpu"
_DEVICE_FUNCTIONS = (
    "all_of any_of atomic_add atomic_maximum atomic_minimum checked_index copysign failed_before floor_div"
    " fmod greatest integer_pow least load longest maximum minimum product remainder report"
    " round_to_bfloat16 shift_left shift_right signbit size_div store trunc_div"
)


@dataclass
class KernelFunction:
    name: str
    text: KernelText
    locations: list[str] = field(default_factory=list)


def source_file(
    kernels: Sequence[KernelFunction],
    products: Mapping[str, str],
    used: Iterable[str],
    host_lines: Sequence[str],
) -> str:
    words = set(re.findall(r"\w+", "\n".join(line for kernel in kernels for line in kernel.text.body)))
    called = [name for name in _DEVICE_FUNCTIONS.split() if name in words]
    lines = [
        "import torch",
        "import triton.language as tl",
        "from triton.language.extra import libdevice",
        "",
        f"from {_RUNTIME} import compaction, library, numbers, products",
        f"from {_RUNTIME}.call import expect_layout",
        *(syntax.wrapped(f"from {_RUNTIME}.functions import (", called) if called else []),
        f"from {_RUNTIME}.kernel import UNBOUNDED, kernel",
    ]
    for kernel in kernels:
        lines += ["", "", *map(syntax.comment, kernel.locations), *kernel.text.definition(kernel.name)]
    lines += ["", "", *(f"{name} = {made}" for made, name in products.items())]
    lines += syntax.wrapped("KERNELS = [", list(used), "]")
    lines += ["", "", "def run(call, arguments):", *syntax.indented(host_lines)]
    return "\n".join(lines) + "\n"
