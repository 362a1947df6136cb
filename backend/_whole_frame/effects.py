"""Refuses what a program does to the world outside its objects, which a compiled call would not repeat."""

from __future__ import annotations

import _thread
import os
import time
import types
from typing import Any

import torch

from latebind._export.ambient.interception import Reading
from latebind._torch_private.traced_frames import asks_for_eager
from latebind._tracer.interruptions import Refusal
from latebind._whole_frame.reads import is_programs

# Modules whose compiled functions only compute, or change objects that a snapshot follows.
_HARMLESS_MODULES = """
    _abc _bisect _collections _contextvars _functools _heapq _json _operator _sre _string _struct _thread
    _weakref binascii builtins cmath collections functools gc itertools math numpy operator re sys time torch
    types unicodedata weakref
"""
_HARMLESS = frozenset(_HARMLESS_MODULES.split())
# Python's own library uses many more, so there only these count.
_OUTWARD_MODULES = frozenset(
    {"_io", "_posixsubprocess", "_queue", "_socket", "_sqlite3", "io", "posix", "select"}
)
_OUTWARD = (breakpoint, input, open, print, time.sleep, _thread.start_new_thread)
_INNOCENT = (os.fspath, os.getpid)
# These read source files, for a message or an import.
_BYSTANDERS = ("importlib", "latebind", "linecache", "sympy", "torch", "warnings")
_COMPILED_METHODS = (types.MethodDescriptorType, types.ClassMethodDescriptorType)


def refuse_effects(frame: types.FrameType, event: str, argument: Any) -> None:
    """A listener to the profiling hook. It raises before the call is made."""
    if event == "call" and frame.f_back is not None:
        if asks_for_eager(frame) and is_programs(frame.f_back):
            raise refusal("asks for a graph break")
        if frame.f_code is torch.save.__code__:
            raise refusal("calls `torch.save`")
    elif event == "c_call" and _has_effect(argument, frame):
        raise refusal(f"calls `{argument.__name__}`")


def _has_effect(function: Any, frame: types.FrameType) -> bool:
    if _package(frame) in _BYSTANDERS and not is_programs(frame):
        return False
    module = _module_of(function)
    if module in _OUTWARD_MODULES or any(function is each for each in _OUTWARD):
        return not any(function is each for each in _INNOCENT) and _is_on_behalf_of_program(frame)
    return module not in _HARMLESS and is_programs(frame)


def _is_on_behalf_of_program(frame: types.FrameType | None) -> bool:
    while frame is not None and not is_programs(frame):
        if _package(frame) in _BYSTANDERS:
            return False
        frame = frame.f_back
    return frame is not None


def _package(frame: types.FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _module_of(function: Any) -> str:
    """For a method, that of the compiled class which defines it."""
    owner = getattr(function, "__self__", None)
    if owner is None or isinstance(owner, types.ModuleType):
        module = function.__module__
    else:
        classes = (owner if isinstance(owner, type) else type(owner)).__mro__
        entries = ((each, vars(each).get(function.__name__)) for each in classes)
        module = next((each for each, x in entries if isinstance(x, _COMPILED_METHODS)), type).__module__
    return (module or "builtins").partition(".")[0]


def refuse_reading(reading: Reading) -> Refusal:
    return refusal(f"calls `{reading.name}`")


class Unrepeatable(Refusal):
    """A refusal that no choice of fixed sizes would avoid."""


def refusal(deed: str, kind: type[Refusal] = Unrepeatable) -> Refusal:
    return kind(f"cannot compile a function that decides on data and {deed}.", "")
