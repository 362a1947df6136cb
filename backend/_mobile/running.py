"""Runs a .pte on PyTorch's tensors, through ExecuTorch's own Python binding."""

from __future__ import annotations

import ctypes
import importlib
import platform
import threading
from pathlib import Path
from typing import Any

import torch

from latebind import _kernel_events
from latebind._boundary import dense
from latebind._mobile import pte
from latebind._mobile.pte import LARGEST_SIZE
from latebind._mobile.signals import Signals
from latebind._package import checks, native
from latebind._package.container import Json, methods_of
from latebind._package.contexts import Context, by_reopening
from latebind._torch_private.allocation import empty_strided_cpu

_CPU = torch.device("cpu")
# By `lb_status`.
_EXCEPTIONS = {
    2: IndexError,
    3: ValueError,
    6: ZeroDivisionError,
    7: OverflowError,
    8: torch.linalg.LinAlgError,
}


class _Thread(ctypes.Structure):
    """`lb_thread`."""

    _fields_ = (
        ("status", ctypes.c_int32),
        ("message", ctypes.c_char * 1024),
        ("generator", ctypes.c_void_p),
        ("generator_size", ctypes.c_size_t),
    )


class _Model(ctypes.Structure):
    """The start of `lb_model`."""

    _fields_ = (("unread", ctypes.c_void_p * 5), ("this_thread", ctypes.CFUNCTYPE(ctypes.POINTER(_Thread))))


# By id. ExecuTorch cannot forget a backend, so a library stays loaded.
_models: dict[str, tuple[_Model, Signals, ctypes.c_void_p]] = {}


class Model:
    """A file and its library. What is loaded from it reads the weights from its bytes, and so holds it."""

    def __init__(self, file: pte.File, path: Path) -> None:
        self._file, self._version = file, file.manifest["delegate"]["version"]
        if self._version not in pte.PAYLOAD_VERSIONS:
            raise RuntimeError(
                f"its payload has version {self._version}, but latebind reads up to {pte.NAMED_METHODS}"
            )
        # What `executorch.runtime` wraps. That takes seconds to import, and always clones the outputs.
        self._binding = importlib.import_module("executorch.extension.pybindings._C")
        self._model, self.signals, self.mark = _load_model(path, file.manifest["delegate"])

    def new_context(self) -> Context:
        described, turn = methods_of(self._file.manifest), threading.Lock()
        if self._version == pte.ONE_PROGRAM:
            kind = "a .pte that was not made from a dict of programs"
            return by_reopening(lambda: Method(self, described[0], self._load("forward")[0], turn), kind)
        reset, cancel, *loaded = self._load("reset", "cancel", *(each["name"] for each in described))

        def reset_in_turn() -> None:
            with turn:  # The delegate would wait for a running call with the GIL held, which that call needs.
                reset((), False)

        methods = [Method(self, *pair, turn) for pair in zip(described, loaded, strict=True)]
        return Context(methods, reset_in_turn, lambda: cancel((), False))

    def _load(self, *names: str) -> list[Any]:
        self.take_failure()
        try:
            program = self._binding._load_program_from_buffer(self._file.whole)
            return [program.load_method(name) for name in names]
        except RuntimeError as error:
            raise self.take_failure() or error from None

    def this_thread(self) -> _Thread:
        return self._model.this_thread().contents

    def take_failure(self) -> Exception | None:
        failure = self.this_thread()
        status, failure.status = failure.status, 0
        message = failure.message.decode(errors="replace")
        return _EXCEPTIONS.get(status, RuntimeError)(message) if status else None


class Method:
    """From the inputs of the signature to its outputs. A context's calls take turns with its memory."""

    def __init__(self, model: Model, described: Json, method: Any, turn: threading.Lock) -> None:
        self._signature, delegate = described["signature"], described["delegate"]
        self._method, self._model, self._turn = method, model, turn
        self._draws = delegate["draws"]
        inputs = self._signature["inputs"]
        self._dtypes = [
            None if each["value"] is not None else getattr(torch, each["dtype"]) for each in inputs
        ]
        self._repeats = [
            (n, room["same_as"]) for n, room in enumerate(delegate["outputs"]) if room["same_as"] is not None
        ]

    def __call__(self, *inputs: Any) -> list[Any]:
        outputs = self._run(inputs) if self._are_plain(inputs) else self._run_converted(inputs)
        for position, earlier in self._repeats:
            outputs[position] = (*inputs, *outputs)[earlier]
        return outputs

    def _are_plain(self, inputs: tuple[Any, ...]) -> bool:
        """Whether the binding sees all that there is to them. The delegate checks their sizes."""
        if len(inputs) != len(self._dtypes):
            return False
        for position, x in enumerate(inputs):
            if not (dense.is_plain(x, self._dtypes[position]) and 0 < x.numel() <= LARGEST_SIZE):
                return False
        return True

    def _checked(self, inputs: tuple[Any, ...]) -> list[Any]:
        return checks.checked_inputs(self._signature, inputs, [_CPU] * len(inputs))

    def _run_converted(self, inputs: tuple[Any, ...]) -> list[Any]:
        described, given = self._signature["inputs"], self._checked(inputs)
        passed = tuple(_plain(x, each["name"]) for x, each in zip(given, described, strict=True))
        outputs = self._run(passed)
        for each, original, copy in zip(described, given, passed, strict=True):
            if each["mutated"] and not original.is_contiguous():
                original.detach().copy_(copy)
        return outputs

    def _run(self, inputs: tuple[Any, ...]) -> list[Any]:
        with self._turn:
            self._model.mark.value = _kernel_events.MARK if _kernel_events.is_wanted() else None
            try:
                execute = self._execute_drawing if self._draws else self._method
                return list(map(_copied, execute(inputs, False)))
            except RuntimeError as error:
                failure = self._model.take_failure() or error
        self._model.signals.raise_if_interrupted()
        # ExecuTorch refuses some sizes before the delegate can say what is wrong with them.
        self._checked(
            tuple(x.item() if dtype is None else x for x, dtype in zip(inputs, self._dtypes, strict=True))
        )
        raise failure

    def _execute_drawing(self, *arguments: Any) -> list[Any]:
        """Lends PyTorch's generator, so that random numbers follow `torch.manual_seed`."""
        thread, state = self._model.this_thread(), torch.get_rng_state()
        thread.generator, thread.generator_size = state.data_ptr(), state.nbytes
        try:
            return self._method(*arguments)
        finally:
            thread.generator = None
            torch.set_rng_state(state)


def _plain(value: Any, name: str) -> torch.Tensor:
    if not isinstance(value, torch.Tensor):
        return torch.tensor(value, dtype=torch.int64, device=_CPU)
    if max(value.shape, default=0) > LARGEST_SIZE:
        raise checks.refusal(name, f"sizes of at most {LARGEST_SIZE}", list(value.shape))
    return value.detach().as_subclass(torch.Tensor).contiguous()


def _copied(output: Any) -> Any:
    """Out of the planned memory. `clone` is slower, and wakes threads that compete with ExecuTorch's."""
    if type(output) is not torch.Tensor:
        return output
    copy = empty_strided_cpu(tuple(output.shape), output.stride(), output.dtype)
    ctypes.memmove(copy.data_ptr(), output.data_ptr(), output.nbytes)
    return copy


def _load_model(path: Path, delegate: Json) -> tuple[_Model, Signals, ctypes.c_void_p]:
    model, places = delegate["model"], pte.libraries_of(path, delegate)
    symbol, found = f"latebind_model_{model}", next(filter(Path.is_file, places), None)
    if found is None:
        raise RuntimeError(f"its library, {places[0]}, is missing")
    code = found.read_bytes()
    if pte.is_altered(code, delegate):
        raise RuntimeError(f"its library, {found}, is damaged or was altered: its checksum does not match")
    if (architecture := native.architecture_of(code)) != platform.machine():
        problem = (
            f"was built for the {architecture} architecture" if architecture else "is truncated or damaged"
        )
        raise RuntimeError(f"its library, {found}, {problem}")
    if f"{symbol}\0".encode() not in code:
        raise RuntimeError(
            f"it is paired with the wrong library: {found} does not hold model {model}."
            " Use the library that was written beside it, or build that from its sources"
        )
    if model not in _models:
        library = native.open_library(code, found.name)
        name = f"latebind_mark_{model}"  # The first release's libraries have none.
        mark = ctypes.c_void_p.in_dll(library, name) if hasattr(library, name) else ctypes.c_void_p()
        _models[model] = _Model.in_dll(library, symbol), Signals.connect(library, model), mark
    if not _models[model][0].this_thread:
        raise RuntimeError("ExecuTorch has no room for another backend")
    return _models[model]
