"""Adds what the first Python host lacks, for the files that carry it.

It sees neither a freed storage nor an overlap between strided arguments, and does not undo a failed call.
It keeps the state in the file's own memory, so it has no contexts.
"""

from __future__ import annotations

import dataclasses
import functools
import mmap
import threading
from collections.abc import Callable
from typing import Any

import torch

from latebind._boundary import dense
from latebind._package import checks
from latebind._package.container import Container
from latebind._package.contexts import Context, Run, by_reopening


def contexts_of(
    file: Container, open_file: Callable[[Container], tuple[Run, str]]
) -> tuple[Callable[[], Context], str]:
    """A function that makes a context, and the level. With state, each further context copies the file."""
    state = [
        (each["data"], bytes(file.blob(each["data"]))) for each in file.manifest["weights"] if each["state"]
    ]
    first, level = open_file(file)
    unused = [first]

    def open_method() -> Run:
        if unused or not state:
            return _completed(file, unused.pop() if unused else first)
        copy = dataclasses.replace(file, memory=mmap.mmap(-1, len(file.memory), flags=mmap.MAP_PRIVATE))
        copy.memory[:] = file.memory
        for place, initial in state:
            copy.blob(place)[:] = initial
        return _completed(copy, open_file(copy)[0])

    return functools.partial(by_reopening, open_method, "a package from the first release"), level


def _completed(file: Container, run: Run) -> Run:
    signature = file.manifest["signature"]
    described = signature["inputs"]
    devices = [torch.device("cpu")] * len(described)
    # None matches no tensor, and so sends the call through every check.
    dtypes = [
        None if x["mutated"] or x["value"] is not None else getattr(torch, x["dtype"]) for x in described
    ]
    if state := [file.blob(each["data"]) for each in file.manifest["weights"] if each["state"]]:
        run = _undoing(run, state)

    def checked(*inputs: Any) -> list[Any]:
        if all(map(dense.is_plain, inputs, dtypes)):
            return run(*inputs)
        return run(*checks.checked_inputs(signature, inputs, devices))

    return checked


def _undoing(run: Run, state: list[memoryview]) -> Run:
    turn = threading.Lock()

    def undone_on_failure(*inputs: Any) -> list[Any]:
        with turn:
            backups = list(map(bytes, state))
            try:
                return run(*inputs)
            except BaseException:
                for memory, backup in zip(state, backups, strict=True):
                    memory[:] = backup
                raise

    return undone_on_failure
