"""Shows the stages of one compilation, as `LATEBIND_DUMP` and `TORCH_LOGS=output_code` ask."""

from __future__ import annotations

import itertools
import os
from pathlib import Path

from torch.fx import GraphModule

from latebind._torch_private.logs import output_code
from latebind.codegen.cpp import CppProgram
from latebind.codegen.loops.text import PrintedProgram
from latebind.lowering.errors import SetupError
from latebind.lowering.tensor_ir import ir
from latebind.lowering.tensor_ir.printer import program_text


class Dump:
    """Each stage is written as soon as it ends, so a failure leaves the ones before it."""

    def __init__(self, graph: GraphModule) -> None:
        root = os.environ.get("LATEBIND_DUMP")
        self._folder = _new_folder(Path(root)) if root else None
        self._numbers = itertools.count()
        if self._folder is not None:
            self._write("aten.txt", graph.print_readable(print_output=False))

    def stage(self, name: str, program: ir.Program) -> None:
        if self._folder is not None:
            self._write(f"{name.replace('/', '.')}.ir", program_text(program))

    def code(self, code: PrintedProgram) -> None:
        output_code.debug("Output code of latebind:\n%s", code.source)
        if self._folder is not None:
            self._write("loops.ir", code.loop_ir)
            self._write("source.cpp" if isinstance(code, CppProgram) else "source.py", code.source)

    def _write(self, name: str, text: str) -> None:
        assert self._folder is not None
        (self._folder / f"{next(self._numbers):03}_{name}").write_text(text, encoding="utf-8")


def _new_folder(root: Path) -> Path:
    """The first unused number, so that processes can share the root and nothing is overwritten."""
    try:
        root.mkdir(parents=True, exist_ok=True)
        number = len(list(root.iterdir()))
        while True:
            folder = root / f"graph_{number:03}"
            try:
                folder.mkdir()
            except FileExistsError:
                number += 1
            else:
                return folder
    except OSError as error:
        problem = f"latebind cannot write its stages to {root}: {error.strerror}."
        raise SetupError(problem, advice="Set LATEBIND_DUMP to a folder that you can write.") from None
