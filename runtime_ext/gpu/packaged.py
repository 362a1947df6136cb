"""Runs the program of a CUDA package.

Generated programs depend on this folder, so a package carries a copy of it. Later releases therefore go on
calling `PackagedProgram` as it is here.
"""

from __future__ import annotations

import builtins
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any

import torch

from latebind.runtime_ext.gpu.call import Call, Setting
from latebind.runtime_ext.gpu.driver import Driver
from latebind.runtime_ext.gpu.queues import Queue

Json = Mapping[str, Any]


def best_code(choices: Sequence[Json], capability: tuple[int, int]) -> Json:
    """A cubin serves its own generation. PTX, which the driver compiles, serves all later ones too."""
    fitting = [
        code
        for code in choices
        if tuple(code["capability"]) <= capability
        and (code["is_ptx"] or code["capability"][0] == capability[0])
    ]
    if not fitting:
        raise RuntimeError("it has no code for a GPU of compute capability {}.{}".format(*capability))
    return max(fitting, key=lambda code: (not code["is_ptx"], code["capability"]))


class PackagedProgram:
    """A function from the program's arguments to its outputs. On the CPU, Triton's interpreter runs it."""

    def __init__(
        self,
        module: ModuleType,
        manifest: Json,
        blob: Callable[[Json], bytes],
        device: torch.device,
        reinterpret: Callable[..., torch.Tensor],
    ) -> None:
        host = manifest["host"]
        failures = [(getattr(builtins, kind), message) for kind, message in host["failures"]]
        self._run, self._setting = (
            module.run,
            Setting(device, host["board_length"], failures, (), reinterpret),
        )
        self.level = "interpreter"
        if device.type == "cpu":
            return
        code = best_code(manifest["code"], torch.cuda.get_device_capability(device))
        self.level, self._driver = code["level"], Driver(device.index)
        with torch.cuda.device(device):
            self._driver.activate()
            for kernel, variants in zip(dict.fromkeys(module.KERNELS), code["kernels"], strict=True):
                launchers = [self._driver.launcher(blob(each["data"]), each) for each in variants]
                kernel.use_launchers(device.index, usual=launchers[0], general=launchers[-1])

    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        device = self._setting.device
        if device.type == "cpu":
            return self._run(Call(self._setting, Queue(0)), arguments)
        with torch.cuda.device(device):
            self._driver.activate()
            queue = Queue(torch.cuda.current_stream().cuda_stream, torch.cuda.is_current_stream_capturing())
            return self._run(Call(self._setting, queue), arguments)
