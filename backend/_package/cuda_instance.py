"""A loaded CUDA package: its weights and state on the GPU, and the host program that the file carries."""

from __future__ import annotations

import contextlib
import hashlib
import importlib
import importlib.abc
import importlib.machinery
import linecache
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any

import torch
import triton

from latebind._package import checks
from latebind._package.container import Container, Json
from latebind._torch_private.reinterpretation import reinterpret_tensor

_CPU = torch.device("cpu")


class CudaInstance:
    """A function from the signature's inputs to its outputs."""

    def __init__(self, file: Container) -> None:
        manifest, device = file.manifest, _device()
        self._signature = manifest["signature"]
        on_cpu = set(manifest["host"]["cpu_arguments"])
        self._devices = [_CPU if n in on_cpu else device for n in range(self._signature["argument_count"])]

        self._arguments: list[Any] = [None] * len(self._devices)
        stored: dict[tuple[int, int], torch.Tensor] = {}
        for weight in manifest["weights"]:
            place = weight["data"]["offset"], weight["data"]["size"]
            if place not in stored:
                stored[place] = _bytes(file, weight["data"]).to(
                    self._devices[weight["argument"]], copy=weight["state"]
                )
            tensor = stored[place].view(getattr(torch, weight["dtype"])).view(weight["shape"])
            self._arguments[weight["argument"]] = tensor
        self._held = {tensor.untyped_storage().data_ptr() for tensor in stored.values()}
        self._state = [self._arguments[each["argument"]] for each in manifest["weights"] if each["state"]]
        self._turn = threading.Lock() if self._state else contextlib.nullcontext()

        package = _CarriedPackage.install(file)
        runtime, program = (importlib.import_module(f"{package}.{name}") for name in ("packaged", "program"))
        self._program = runtime.PackagedProgram(
            program, manifest, lambda place: bytes(file.blob(place)), device, reinterpret_tensor
        )
        self.level: str = self._program.level

    @torch.no_grad()
    def __call__(self, *inputs: Any) -> list[Any]:
        described, arguments = self._signature["inputs"], list(self._arguments)
        devices = [self._devices[each["argument"]] for each in described]
        given = checks.checked_inputs(self._signature, inputs, devices)
        for each, value in zip(described, given, strict=True):
            arguments[each["argument"]] = value.contiguous() if isinstance(value, torch.Tensor) else value
        with self._turn, _restored_on_failure(self._state):
            outputs = [each.clone() if self._is_held(each) else each for each in self._program(arguments)]
        for each, value in zip(described, given, strict=True):
            if each["mutated"] and arguments[each["argument"]] is not value:
                value.copy_(arguments[each["argument"]])
        return outputs

    def _is_held(self, output: Any) -> bool:
        return isinstance(output, torch.Tensor) and output.untyped_storage().data_ptr() in self._held


@contextlib.contextmanager
def _restored_on_failure(state: Sequence[torch.Tensor]) -> Iterator[None]:
    backups = [tensor.clone() for tensor in state]
    try:
        yield
    except BaseException:
        with torch.inference_mode():  # The package may have been loaded in that mode.
            for tensor, backup in zip(state, backups, strict=True):
                tensor.copy_(backup)
        raise


def _device() -> torch.device:
    if triton.knobs.runtime.interpret:
        return _CPU
    if not torch.cuda.is_available():
        raise RuntimeError("it was built for CUDA, but PyTorch finds no GPU")
    return torch.device("cuda", torch.cuda.current_device())


def _bytes(file: Container, place: Json) -> torch.Tensor:
    if not place["size"]:
        return torch.empty(0, dtype=torch.uint8)
    return torch.frombuffer(file.blob(place), dtype=torch.uint8)


class _CarriedPackage(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Imports a file's modules from memory, under a name that is theirs alone."""

    def __init__(self, name: str, sources: Mapping[str, str]) -> None:
        self.name = name
        self.sources = {
            f"{name}.{module}".removesuffix(".__init__"): text for module, text in sources.items()
        }

    @staticmethod
    def install(file: Container) -> str:
        host = file.manifest["host"]
        sources = {module: str(file.blob(place), "utf-8") for module, place in host["modules"].items()}
        name = f"latebind_package_{hashlib.sha256(repr(sources).encode()).hexdigest()[:16]}"
        if name not in sys.modules:
            old, new = f"from {host['package']}", f"from {name}"
            renamed = {module: text.replace(old, new) for module, text in sources.items()}
            sys.meta_path.insert(0, _CarriedPackage(name, renamed))
        return name

    def find_spec(self, name: str, path: Any, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if name not in self.sources:
            return None
        return importlib.machinery.ModuleSpec(name, self, is_package=name == self.name)

    def exec_module(self, module: ModuleType) -> None:
        # Triton reads each kernel's source back, as tracebacks do.
        source, filename = self.sources[module.__name__], f"<{module.__name__}>"
        linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
        exec(compile(source, filename, "exec", dont_inherit=True), vars(module))
