"""Intercepts what a model reads besides its arguments and its state: clocks and Python's generators."""

from __future__ import annotations

import contextlib
import datetime
import functools
import os
import random
import secrets
import sys
import time
import types
import uuid
from collections.abc import Callable, Collection, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from latebind._export.ambient.patching import StandIn, methods_replaced, module_namespaces, replace_references
from latebind._tracer.interruptions import Refusal, entry_frame, is_program_file
from latebind.lowering.errors import Location

_CLOCKS = """
    time monotonic perf_counter process_time thread_time clock_gettime
    time_ns monotonic_ns perf_counter_ns process_time_ns thread_time_ns clock_gettime_ns
    asctime ctime gmtime localtime strftime
"""
_FUNCTIONS = {
    time: _CLOCKS,
    os: "getrandom times urandom",
    secrets: "choice randbelow randbits token_bytes token_hex token_urlsafe",
    uuid: "uuid1 uuid4",
}
_CALENDARS = ((datetime.datetime, "now"), (datetime.datetime, "utcnow"), (datetime.date, "today"))
_NOT_DRAWS = ("get_state", "getstate", "spawn")
# These call each other on the model's behalf.
_GENERATOR_PACKAGES = ("numpy", "random", "secrets", "uuid")
# These read clocks or draw for their own ends.
_BYSTANDERS = ("filelock", "loguru", "rich", "sympy", "tqdm")
# NumPy calls this to seed a generator that was given no seed.
NUMPY_ENTROPY = "numpy.random.bit_generator.randbits"


@dataclass(frozen=True)
class Reading:
    """One intercepted call."""

    name: str  # such as "time.monotonic" or "random.uniform"
    generator: Any  # whose method it is, or None
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    caller: types.FrameType

    @property
    def method(self) -> str:
        return self.name.rpartition(".")[2]

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    def is_the_programs(self) -> bool:
        """Not so for a library's bookkeeping, or for a module that is being imported."""
        frame = _reader(self.caller)
        if frame is None or _package(frame) in _BYSTANDERS:
            return False
        if any(each.f_code.co_filename.startswith("<frozen importlib") for each in _outwards(frame)):
            return False
        # A generator expression, or an operator that we stand in for, is called from our own code.
        return is_program_file(frame.f_code.co_filename) or _package(frame) == "latebind"


def _outwards(frame: types.FrameType | None) -> Iterator[types.FrameType]:
    while frame is not None and frame is not entry_frame.get():
        yield frame
        frame = frame.f_back


def _reader(caller: types.FrameType) -> types.FrameType | None:
    """The frame on whose behalf a call is made."""
    return next((each for each in _outwards(caller) if _package(each) not in _GENERATOR_PACKAGES), None)


def _package(frame: types.FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


Handler = Callable[[Reading], Any]
_handler: ContextVar[Handler | None] = ContextVar("latebind_ambient_handler", default=None)


@contextlib.contextmanager
def handled_by(handler: Handler | None) -> Iterator[None]:
    token = _handler.set(handler)
    try:
        yield
    finally:
        _handler.reset(token)


class _StandIn(StandIn):
    """With no handler, as on another thread, it is the function itself. Like a built-in, it does not bind."""

    __slots__ = ("_function", "_name")

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self._name, self._function = name, function

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if (handler := _handler.get()) is None:
            return self._function(*args, **kwargs)
        owner = getattr(self._function, "__self__", None)
        generator = owner if isinstance(owner, _generator_classes()) else None
        with handled_by(None):
            return handler(Reading(self._name, generator, self._function, args, kwargs, sys._getframe(1)))

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_function"), name)


class _Method:
    def __init__(self, name: str, descriptor: Any) -> None:
        self._name, self._descriptor = name, descriptor

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        method = self._descriptor.__get__(instance, owner)
        if _handler.get() is None:
            return method
        # sympy shuffles a list, with a generator of its own, for each fact that it deduces about a size.
        reader = _reader(sys._getframe(1))
        return method if reader and _package(reader) == "sympy" else _StandIn(self._name, method)


@functools.cache
def _generator_classes() -> tuple[type, ...]:
    from numpy.random import BitGenerator, Generator, RandomState

    return random.Random, random.SystemRandom, Generator, RandomState, BitGenerator


def _draw_name(kind: type, method: str) -> str:
    return f"random.{method}" if issubclass(kind, random.Random) else f"numpy.random.{method}"


@functools.cache
def _methods() -> dict[tuple[type, str], _Method]:
    names: dict[tuple[type, str], str] = {
        (kind, name): f"datetime.{kind.__name__}.{name}" for kind, name in _CALENDARS
    }
    for kind in _generator_classes():
        for name in dir(kind):
            if not name.startswith("_") and name not in _NOT_DRAWS and callable(getattr(kind, name)):
                names[kind, name] = _draw_name(kind, name)
    return {
        (kind, name): _Method(text, next(vars(base)[name] for base in kind.__mro__ if name in vars(base)))
        for (kind, name), text in names.items()
    }


def _is_bound_draw(value: Any) -> bool:
    is_method = type(value) in (types.MethodType, types.BuiltinMethodType)
    return is_method and isinstance(value.__self__, _generator_classes()) and value.__name__ not in _NOT_DRAWS


class References:
    """The places in which a function that reads has been replaced by its stand-in."""

    def __init__(self) -> None:
        self._stand_ins: dict[int, _StandIn] = {}  # by the id of the function, which each keeps alive
        self._holders: list[Any] = []
        for module, names in _FUNCTIONS.items():
            for name in names.split():
                if callable(function := getattr(module, name, None)):
                    self._stand_ins[id(function)] = _StandIn(f"{module.__name__}.{name}", function)

    def replace_in(self, objects: Collection[Any]) -> bool:
        """Whether any of these held such a function, or a generator's bound method."""
        modules = [vars(sys.modules[name]) for name in ("random", "numpy.random") if name in sys.modules]
        for draw in filter(_is_bound_draw, [*(x for module in modules for x in module.values()), *objects]):
            name = _draw_name(type(draw.__self__), draw.__name__)
            self._stand_ins.setdefault(id(draw), _StandIn(name, draw))
        changed = replace_references(objects, self._stand_ins)
        self._holders += changed
        return bool(changed)

    def refuse_if_in_tuples(self, objects: Collection[Any], location: Location | None) -> None:
        """No reference in a tuple can be replaced, so a call through it would not be seen."""
        for items in (each for each in objects if type(each) is tuple):
            for found in filter(None, (self._stand_ins.get(id(item)) for item in items)):
                problem = f"cannot export a model that keeps `{found._name}` in a tuple."
                raise Refusal(problem, "Keep it in a variable, an attribute or a list.", location)

    def restore(self) -> None:
        originals = {id(each): each._function for each in self._stand_ins.values()}
        # A module that was imported meanwhile may have taken a stand-in.
        replace_references([*self._holders, *module_namespaces()], originals)


@contextlib.contextmanager
def intercepted(reached: Collection[Any]) -> Iterator[References]:
    """Lets `handled_by` see the readings made through a module, or through one of the model's objects."""
    references = References()
    with contextlib.ExitStack() as stack:
        stack.enter_context(methods_replaced(_methods()))
        stack.callback(references.restore)
        references.replace_in([*module_namespaces(), *reached])
        stack.enter_context(_numpy_entropy_named())
        yield references


@contextlib.contextmanager
def _numpy_entropy_named() -> Iterator[None]:
    """NumPy's compiled code has no frame by which its call could be told from the model's own."""
    module, _, name = NUMPY_ENTROPY.rpartition(".")
    namespace = vars(sys.modules[module]) if module in sys.modules else {}
    before = namespace.get(name)
    namespace[name] = _StandIn(NUMPY_ENTROPY, random.SystemRandom().getrandbits)
    try:
        yield
    finally:
        namespace[name] = before


class GeneratorStates:
    """Puts back the generators that it was shown."""

    def __init__(self) -> None:
        self._undo: dict[int, Callable[[], None]] = {}

    def save(self, generator: Any) -> None:
        if generator is None or id(generator) in self._undo or isinstance(generator, random.SystemRandom):
            return
        if isinstance(generator, random.Random):
            if not hasattr(generator, "gauss_next"):  # Its constructor is seeding it.
                return
            undo = functools.partial(generator.setstate, generator.getstate())
        elif hasattr(generator, "get_state"):
            undo = functools.partial(generator.set_state, generator.get_state(legacy=False))
        else:
            source = getattr(generator, "bit_generator", generator)
            undo = functools.partial(setattr, source, "state", source.state)
        self._undo[id(generator)] = undo

    def restore(self) -> None:
        with handled_by(None):
            while self._undo:
                self._undo.popitem()[1]()
