"""Builds the code of a CUDA package, with no GPU: cubins, the host program and the runtime that it uses."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

from latebind import _triton
from latebind._dump import Dump
from latebind._export.flatten import FlatProgram
from latebind._package.container import Blobs, Json
from latebind._pipeline import first_gpu
from latebind.codegen.triton import print_program
from latebind.lowering.errors import CompileError, SetupError
from latebind.lowering.targets import Target
from latebind.lowering.tensor_ir import ir
from latebind.lowering.tensor_ir.values import CPU, Value
from latebind.runtime_ext import gpu
from latebind.runtime_ext.gpu.kernel import Kernel

# The first also gives the PTX, since Triton's for 9.0 is specific to that GPU.
_CAPABILITIES = ((8, 0), (9, 0))
_WARP_SIZE = 32
_PARAMETERS = re.compile(r"\.entry\s+\w+\(([^)]*)\)")


def target_of(flat: FlatProgram) -> Target:
    """A program that was exported on the CPU moves to the GPU as a whole."""
    if not isinstance(tl.sum, triton.JITFunction):
        raise SetupError(
            "latebind cannot compile for a GPU, because Triton was imported with TRITON_INTERPRET=1.",
            advice="Unset it while packaging.",
        )
    return _triton.target_for(first_gpu(flat.graph) or CPU)


def add_code(flat: FlatProgram, program: ir.Program, blobs: Blobs, dump: Dump) -> Json:
    """Returns the members of the manifest that locate it."""
    device = first_gpu(flat.graph) or CPU
    code = print_program(program, device)
    dump.code(code)
    kernels = list(dict.fromkeys(_triton.execute(code.source)["KERNELS"]))
    with _triton.compiler_threads() as pool:
        built = [list(pool.map(_variants, kernels, [each] * len(kernels))) for each in _CAPABILITIES]
    levels = [
        *zip(_CAPABILITIES, built, ["cubin"] * len(built), strict=True),
        (_CAPABILITIES[0], built[0], "ptx"),
    ]
    modules = {path.stem: path.read_bytes() for path in sorted(Path(gpu.__file__).parent.glob("*.py"))}
    params = enumerate(program.body.params)
    return {
        "architecture": "cuda",
        "libraries": [],
        "code": [
            {
                "level": "{}_{}{}".format("compute" if form == "ptx" else "sm", *capability),
                "capability": capability,
                "is_ptx": form == "ptx",
                "kernels": [[_add_binary(each, form, blobs) for each in variants] for variants in binaries],
            }
            for capability, binaries, form in levels
        ],
        "host": {
            "package": gpu.__name__,
            "modules": {
                name: blobs.add(text) for name, text in (modules | {"program": code.source.encode()}).items()
            },
            "board_length": code.board_length,
            "failures": [(kind.__name__, message) for kind, message in code.failures],
            "cpu_arguments": [n for n, each in params if isinstance(each, Value) and each.device != device],
        },
    }


def _variants(kernel: Kernel, capability: tuple[int, int]) -> list[Any]:
    """The usual form, and then any other that is needed for all sizes and alignments."""
    target = GPUTarget("cuda", 10 * capability[0] + capability[1], _WARP_SIZE)
    general = [kernel.compile(target, wide=True, aligned=False)] if kernel.has_variants else []
    return [kernel.compile(target), *general]


def _add_binary(binary: Any, form: str, blobs: Blobs) -> Json:
    (declared,), about = _PARAMETERS.findall(binary.asm["ptx"]), binary.metadata
    parameters = declared.split(",")
    if not all(re.search(r"\.param \.[usb]64", each) for each in parameters) or about.global_scratch_size:
        raise CompileError(f"latebind cannot launch the kernels that Triton {triton.__version__} builds.")
    return {
        "name": about.name,
        "threads": about.num_warps * _WARP_SIZE,
        "shared_bytes": about.shared,
        "parameter_count": len(parameters),
        "data": blobs.add(binary.asm["ptx"].encode() + b"\0" if form == "ptx" else binary.asm["cubin"]),
    }
