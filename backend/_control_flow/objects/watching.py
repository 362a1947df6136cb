"""Watches which functions a traced program calls, through Python's profiling hook.

That is how export learns of the state that no variable leads to, such as a helper's globals, and of
what leaves no trace in the graph: imports, context managers, and numbers that are turned into text.
"""

from __future__ import annotations

import contextlib
import importlib
import sys
import threading
import types
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch

from latebind._control_flow.objects import messages
from latebind._control_flow.objects.aliases import Aliases
from latebind._control_flow.objects.object_snapshot import ObjectSnapshot
from latebind._control_flow.objects.type_tests import TypeTests
from latebind._control_flow.source import usage
from latebind._control_flow.source.usage import Function, Owner, can_convert
from latebind._tracer.interruptions import (
    Interruption,
    NeedsConversion,
    Refusal,
    asking_frame,
    is_program_file,
)

_SPECIAL = frozenset({"<module>", "__enter__", "__exit__", "__repr__", "__format__"})
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_attempted_imports: set[str] = set()

# Is told of each event of the profiling hook.
Listener = Callable[[types.FrameType, str, Any], None]
current: ContextVar[Watcher | None] = ContextVar("latebind_watcher", default=None)


class NeedsImport(Interruption):
    """The program imports a module. That has to happen outside the trace, or its tensors would be fake."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def load(self) -> None:
        _attempted_imports.add(self.name)
        with contextlib.suppress(Exception):  # The program meets the error itself, in the next trace.
            importlib.import_module(self.name)
            _attempted_imports.discard(self.name)


class _Hook:
    """Adds each function that is called to some snapshots."""

    def __init__(self, snapshot: ObjectSnapshot) -> None:
        snapshot.spares_caches = True
        self.snapshots = [snapshot]  # and one for each open branch or loop
        self.is_on = False
        self._outer_imports = _count_imports(sys._getframe())
        # A profiler that is written in C could not be put back.
        is_profiled = sys.getprofile() is not None
        self._set_hook: Any = sys.settrace if is_profiled else sys.setprofile
        self._earlier_hook = sys.gettrace() if is_profiled else None

    @contextlib.contextmanager
    def switched(self, is_on: bool) -> Iterator[None]:
        was_on = self.is_on
        self._switch(is_on)
        try:
            yield
        finally:
            self._switch(was_on)

    def _switch(self, is_on: bool) -> None:
        self.is_on = is_on
        self._set_hook(self._on_event if is_on else self._earlier_hook)

    def _on_event(self, frame: types.FrameType, event: str, argument: Any) -> None:
        if event != "call" or usage.owner_of(frame.f_globals) is Owner.SYSTEM:
            return
        function = Function(frame.f_code, frame.f_globals)
        if function.key not in self.snapshots[-1].functions and not self._is_importing(frame):
            for snapshot in self.snapshots:
                if function.key not in snapshot.functions:
                    snapshot.add_function(function)

    def _is_importing(self, frame: types.FrameType | None) -> bool:
        return _count_imports(frame) > self._outer_imports


class Watcher(_Hook):
    def __init__(self, snapshot: ObjectSnapshot, keeps_apart: bool, listener: Listener | None) -> None:
        super().__init__(snapshot)
        self._listener = listener
        self.keeps_apart = keeps_apart  # whether values that a branch cannot join become an `Either`
        self.whole_call = snapshot
        self.aliases, self._type_tests = Aliases(), TypeTests()
        self.has_arrays = False  # whether a traced tensor has gone to NumPy
        self.managers: list[Any] = []  # the context managers that the program is inside
        self.caches: list[tuple[Any, Refusal]] = []  # those written under a decision on data

    def _on_event(self, frame: types.FrameType, event: str, argument: Any) -> None:
        if self._listener is not None:
            self._listener(frame, event, argument)
        if event == "call":
            if frame.f_code.co_name in _SPECIAL:
                self._on_special_call(frame)
            self._type_tests.on_call(frame)
            super()._on_event(frame, event, argument)
        elif event == "c_call" and argument is isinstance:
            self._type_tests.on_isinstance(frame)
        elif event == "c_call" and argument is torch.from_numpy:
            if (
                self.has_arrays
                and is_program_file(frame.f_code.co_filename)
                and (caller := asking_frame())
                and can_convert(caller)
            ):
                raise NeedsConversion(caller)
        elif event == "c_call" and (natives := self.snapshots[-1].natives):
            native = natives.get(id(getattr(argument, "__self__", None)))
            is_programs = native is not None and usage.owner_of(frame.f_globals) is not Owner.SYSTEM
            if native is not None and is_programs and not isinstance(native.owner, _LOCKS):
                native.calls += 1

    def _on_special_call(self, frame: types.FrameType) -> None:
        code = frame.f_code
        if code.co_name == "<module>":
            name = frame.f_globals.get("__name__", "")
            is_new = getattr(sys.modules.get(name), "__dict__", None) is frame.f_globals and _is_loader(
                frame.f_back
            )
            is_wanted = usage.owner_of(frame.f_globals) is not Owner.SYSTEM and name not in _attempted_imports
            if is_new and is_wanted and not self._is_importing(frame.f_back):
                raise NeedsImport(name)
        elif messages.formats_symbols(code):
            messages.check_formatting(frame)
        elif code.co_name in ("__enter__", "__exit__") and code.co_argcount:
            manager = frame.f_locals[code.co_varnames[0]]
            if code.co_name == "__exit__":
                self.managers = [each for each in self.managers if each is not manager]
            elif _is_entered_by_program(frame):
                self.managers.append(manager)

    def add_cache(self, holder: Any, refusal: Refusal) -> None:
        refusal.dismiss()  # until `finish` has seen every function that uses it
        self.caches.append((holder, refusal))

    def finish(self) -> None:
        """The checks that need the whole call to have been seen."""
        if self.aliases.any_shared:
            for function in self.whole_call.functions.values():
                is_library = usage.owner_of(function.f_globals) is Owner.LIBRARY
                if usage.compares_identity(function.f_code, is_library) and can_convert(function):
                    NeedsConversion(function)  # type: ignore[arg-type]  # which registers itself
        self.aliases.check_copies()
        for holder, refusal in self.caches:
            if not self.whole_call.is_only_a_cache(holder):
                raise refusal


def _frames_from(frame: types.FrameType | None) -> Iterator[types.FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _is_loader(frame: types.FrameType | None) -> bool:
    return frame is not None and frame.f_code.co_filename.startswith("<frozen importlib")


def _count_imports(frame: types.FrameType | None) -> int:
    return sum(each.f_code.co_name == "<module>" and _is_loader(each.f_back) for each in _frames_from(frame))


def _is_entered_by_program(frame: types.FrameType) -> bool:
    """By its own `with`, or for it by a decorator or an ExitStack."""
    callers = (each for each in _frames_from(frame.f_back) if each.f_globals is not vars(contextlib))
    caller = next(callers, None)
    is_decorator = frame.f_back is not None and frame.f_back.f_code.co_name == "inner"
    return is_decorator or (caller is not None and usage.owner_of(caller.f_globals) is not Owner.SYSTEM)


@contextlib.contextmanager
def watching(snapshot: ObjectSnapshot, keeps_apart: bool, listener: Listener | None = None) -> Iterator[None]:
    """For the call of the model. The snapshot grows by whatever the functions that run can reach."""
    token = current.set(watcher := Watcher(snapshot, keeps_apart, listener))
    try:
        with watcher.switched(True):
            yield
        watcher.finish()
    finally:
        current.reset(token)


@contextlib.contextmanager
def extending(snapshot: ObjectSnapshot) -> Iterator[None]:
    """The same for one side of a branch, or a loop's body."""
    watcher = watcher_now()
    watcher.snapshots.append(snapshot)
    try:
        with watcher.switched(True):
            yield
    finally:
        watcher.snapshots.pop()


def following_calls(snapshot: ObjectSnapshot) -> contextlib.AbstractContextManager[None]:
    """For a call of the model on real tensors, which only has to be undone."""
    return _Hook(snapshot).switched(True)


def paused() -> contextlib.AbstractContextManager[None]:
    """For work that runs none of the program's code. Python is slower while it is watched."""
    watcher = current.get()
    return watcher.switched(False) if watcher and watcher.is_on else contextlib.nullcontext()


def paused_for(function: Any) -> contextlib.AbstractContextManager[None]:
    """`paused`, if the function is PyTorch's. Any library may let a mode handle its functions."""
    is_pytorchs = (
        not isinstance(function, types.FunctionType) or usage.owner_of(function.__globals__) is Owner.SYSTEM
    )
    return paused() if is_pytorchs else contextlib.nullcontext()


def watcher_now() -> Watcher:
    watcher = current.get()
    assert watcher is not None
    return watcher
