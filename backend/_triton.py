"""Compiles a graph for the Triton target, and loads it into this process."""

from __future__ import annotations

import contextlib
import functools
import linecache
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import triton
import triton.language as tl

from latebind._aten_fallback import aten_fallback
from latebind._torch_private.reinterpretation import reinterpret_tensor
from latebind.codegen import cache
from latebind.codegen.triton import TritonProgram
from latebind.lowering.errors import SetupError
from latebind.lowering.library import ROUTINES
from latebind.lowering.targets import Target
from latebind.runtime_ext.gpu import queues
from latebind.runtime_ext.gpu.call import Call, Setting
from latebind.runtime_ext.gpu.kernel import Kernel
from latebind.runtime_ext.gpu.replay import Replayer

_MISSING_ROUTINES = tuple(name for name, routine in ROUTINES.items() if not routine.on_gpu)


def check_can_run(device: torch.device) -> None:
    if device.type == "cpu" and not triton.knobs.runtime.interpret:
        raise SetupError(
            'latebind got options={"target": "triton"} for a graph with no CUDA tensors.',
            advice="Move the inputs to a GPU, or set TRITON_INTERPRET=1 to run in Triton's interpreter.",
        )
    if device.type != "cpu" and not isinstance(tl.sum, triton.JITFunction):
        raise SetupError(
            "latebind cannot compile for a GPU, because Triton was imported with TRITON_INTERPRET=1.",
            advice="Unset it, or move the inputs to the CPU.",
        )


def target_for(device: torch.device, is_interpreted: bool = False) -> Target:
    """The interpreter gets attention as generated kernels, since PyTorch's for the CPU would test nothing."""
    missing = (*_MISSING_ROUTINES, "attention") if is_interpreted else _MISSING_ROUTINES
    # Dynamo guards on this setting, so a change compiles again.
    deterministic = torch.are_deterministic_algorithms_enabled()
    return Target(device, is_gpu=True, deterministic=deterministic, missing_routines=missing)


def compiler_threads() -> ThreadPoolExecutor:
    """Threads in which Triton may compile."""
    _parse_in_turn()
    return ThreadPoolExecutor()


@functools.cache
def _parse_in_turn() -> None:
    """Triton calls `ast.parse`, which fails in Python 3.11 and early 3.12 if two threads are inside it."""
    owner: Any = next(kind for kind in triton.JITFunction.__mro__ if "parse" in vars(kind))
    parse, turn = owner.parse, threading.RLock()

    @functools.wraps(parse)
    def locked(function: Any) -> Any:
        with turn:
            return parse(function)

    owner.parse = locked


def execute(source: str) -> dict[str, Any]:
    """The globals of a generated module. Triton reads each kernel's source back, as tracebacks do."""
    filename = f"<latebind {cache.key_of(source)}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    namespace: dict[str, Any] = {"__name__": "latebind_program"}
    exec(compile(source, filename, "exec", dont_inherit=True), namespace)
    return namespace


class LoadedProgram:
    """A function from the program's arguments to its tensors and numbers."""

    def __init__(
        self, code: TritonProgram, constants: Sequence[torch.Tensor], device: torch.device, replays: bool
    ) -> None:
        module = execute(code.source)
        fallbacks = tuple(map(aten_fallback, code.fallbacks))
        self._run, self._constants, self._device = module["run"], list(constants), device
        self._setting = Setting(device, code.board_length, code.failures, fallbacks, reinterpret_tensor)
        self._replayer = Replayer(self._run, self._setting, device.index) if replays else None
        if device.type != "cpu":
            queues.current_stream(device.index)  # Starts Triton's driver, before threads can race to.
            # Now, and not at the first launch, so that no later call waits for a compiler.
            with compiler_threads() as pool:
                list(pool.map(self._prepare, dict.fromkeys(module["KERNELS"])))

    def _prepare(self, kernel: Kernel) -> None:
        with torch.cuda.device(self._device):
            kernel.launcher(self._device.index)

    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        given, index = [*arguments, *self._constants], self._device.index
        if self._device.type == "cpu":
            return self._run(Call(self._setting, queues.Queue(0)), given)
        with contextlib.nullcontext() if torch.cuda.current_device() == index else torch.cuda.device(index):
            stream = queues.current_stream(index)
            is_captured = torch.cuda.is_current_stream_capturing()
            if self._replayer is None or is_captured:
                return self._run(Call(self._setting, queues.Queue(stream, is_captured)), given)
            return self._replayer(given, stream)
