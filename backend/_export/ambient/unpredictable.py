"""Values that differ from call to call and that a program cannot compute, such as a draw from `random`.

The model may compute with one, as long as the result goes nowhere.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import fx

from latebind._torch_private.fake_tensors import formula
from latebind._tracer.interruptions import Refusal
from latebind._tracer.recorder import Recorder
from latebind.lowering.errors import Location

_ORIGIN = "latebind_unpredictable"


@dataclass(frozen=True)
class Origin:
    call: str
    advice: str
    location: Location | None

    def refusal(self) -> Refusal:
        problem = f"cannot export a model whose result depends on `{self.call}`, which differs in each call."
        return Refusal(problem, self.advice, self.location)


def number(recorder: Recorder, origin: Origin, kind: type, bounds: tuple[float, float] | None = None) -> Any:
    """A symbol, read from a node that `refuse_if_used` will look for."""
    source = torch.empty((), dtype={float: torch.float64, int: torch.int64}[kind], device="cpu")
    recorder.node_of(source).meta[_ORIGIN] = origin
    value = source.item()
    if bounds is not None:
        recorder.fake_env.bound(formula(value), *bounds)
    return value


def is_source(node: fx.Node) -> bool:
    return _ORIGIN in node.meta


def refuse_if_used(module: fx.GraphModule) -> None:
    """For a graph without dead code."""
    for each in module.modules():
        for node in filter(is_source, each.graph.nodes if isinstance(each, fx.GraphModule) else ()):
            raise node.meta[_ORIGIN].refusal()


class Opaque:
    """For anything but a number. What is computed from it is opaque too, and to look inside is refused."""

    __slots__ = ("_origin",)
    __array_ufunc__ = None  # so that `array + opaque` comes here

    def __init__(self, origin: Origin) -> None:
        self._origin = origin

    def _derive(self, *args: Any, **kwargs: Any) -> Opaque:
        return self

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise self._origin.refusal()

    def __getattr__(self, name: str) -> Opaque:
        if name.startswith("_"):
            raise AttributeError(name)
        return self

    def __format__(self, spec: str) -> str:
        return repr(self)

    def __repr__(self) -> str:
        return f"<the result of {self._origin.call}>"

    @classmethod
    def __torch_function__(cls, func: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        refuse_if_among([*args, *(kwargs or {}).values()])
        raise TypeError(f"{func.__name__} got a value that export cannot follow")


_BINARY = [
    "add",
    "and",
    "floordiv",
    "lshift",
    "matmul",
    "mod",
    "mul",
    "or",
    "pow",
    "rshift",
    "sub",
    "truediv",
    "xor",
]
for _name in (
    *_BINARY,
    *(f"r{each}" for each in _BINARY),
    *["abs", "call", "eq", "ge", "getitem", "gt", "invert", "le", "lt", "ne", "neg", "round"],
):
    setattr(Opaque, f"__{_name}__", Opaque._derive)
for _name in [
    "array",
    "bool",
    "bytes",
    "complex",
    "contains",
    "float",
    "hash",
    "index",
    "int",
    "iter",
    "len",
    "setitem",
]:
    setattr(Opaque, f"__{_name}__", Opaque._refuse)


def refuse_if_among(values: Any) -> None:
    for value in values:
        if isinstance(value, Opaque):
            value._refuse()
        elif type(value) in (list, tuple):
            refuse_if_among(value)
