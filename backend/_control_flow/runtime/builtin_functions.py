"""Stand-ins for Python's built-in functions, which insist on plain numbers and known lengths."""

from __future__ import annotations

import functools
import inspect
import itertools
import math
import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from latebind._control_flow.merge.branching import assume
from latebind._control_flow.merge.growing_list import GrowingList
from latebind._control_flow.objects import messages
from latebind._control_flow.objects.holders import read_cell
from latebind._control_flow.runtime import arrays, formatting, lookups, math_functions, sequences
from latebind._control_flow.runtime.call_frame import Frame, Generated, as_it_is, resolved
from latebind._control_flow.runtime.sequences import (
    Counted,
    CountedIterator,
    as_counted,
    as_number,
    has_late_length,
)
from latebind._control_flow.runtime.variables import id_, is_traced, negation, read, truth
from latebind._torch_private.fake_tensors import SYMBOLIC, FakeTensor
from latebind._torch_private.symbols import require
from latebind._tracer.interface import active

Function = Callable[..., Any]
_PLAIN_TYPES = {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}
_STANDS_FOR: dict[Any, type] = {
    **{kind: type(example) for kind, example in _PLAIN_TYPES.items()},
    FakeTensor: Tensor,
    GrowingList: list,
    formatting.StringFromData: str,
    arrays.Array: np.ndarray,
}


def _len(items: Any) -> Any:
    counted = None if isinstance(items, CountedIterator) else as_counted(items)
    return len(items) if counted is None else counted.length


def _converting(plain: Function, symbolic: Function) -> Function:
    def convert(*args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 1 or not is_traced(args[0]):
            return plain(*args, **kwargs)
        value = as_number(args[0])
        return symbolic(value) if isinstance(value, SYMBOLIC) else plain(value)

    return convert


def _math_function(name: str) -> Function:
    def compute(*args: Any) -> Any:
        if not any(map(is_traced, args)):
            return getattr(math, name)(*args)
        return math_functions.call_math(name, *map(as_number, args))

    return compute


def _isinstance(value: Any, kinds: Any) -> bool:
    if type(value) is formatting.StringFromData:
        value = ""
    if type(value) is arrays.Array:
        value = np.empty(0)
    return isinstance(value, kinds) or isinstance(_PLAIN_TYPES.get(type(value), value), kinds)


def _type(*args: Any, **kwargs: Any) -> Any:
    kind = type(*args, **kwargs)
    return _STANDS_FOR.get(kind, kind)


def _all_items(frame: Frame, items: Any) -> Any:
    """A list, which is a GrowingList if its length depends on data."""
    if isinstance(items, Generated):
        return items.collected()
    if isinstance(items, GrowingList):
        return items.copy()
    if has_late_length(items):
        if isinstance(items, CountedIterator) and isinstance(items.items, GrowingList) and items.is_fresh():
            items.position = items.items.size()
            return items.items.copy()
        return frame.collect(items, as_it_is)
    return list(items)


def list_(frame: Frame, items: Any = ()) -> Any:
    return _all_items(frame, items)


def tuple_(frame: Frame, items: Any = ()) -> Any:
    collected = _all_items(frame, items)
    return collected if isinstance(collected, GrowingList) else tuple(collected)


def _sorted(frame: Frame, items: Any, **how: Any) -> Any:
    collected = _all_items(frame, items)
    collected.sort(**how)
    return collected


def _map(frame: Frame, function: Function, *iterables: Any) -> Any:
    return sequences.map_(callee(frame, function), *map(resolved, iterables))


def _filter(frame: Frame, test: Function | None, items: Any) -> Any:
    if not has_late_length(items := resolved(items)):
        return filter(test, items)
    return frame.generate(items, lambda item: (lambda: truth(test(item) if test else item), lambda: item))


def _next(frame: Frame, items: Any, *default: Any) -> Any:
    if not isinstance(items := resolved(items), CountedIterator) or not has_late_length(rest := items.rest()):
        return next(items, *default)
    items.position += 1  # type: ignore[operator]
    has_more = truth(rest.length > 0)  # type: ignore[operator]
    if not default:
        assume(has_more, "StopIteration: the iterator has no more items")
        return rest.item(0)
    return read(frame.choose(has_more, lambda: rest.item(0), lambda: default[0]), "this item")


def _counting(function: Function) -> Function:
    return lambda *args, **kwargs: function(*map(resolved, args), **kwargs)


def _divmod(a: Any, b: Any) -> Any:
    return (a // b, a % b) if isinstance(a, SYMBOLIC) or isinstance(b, SYMBOLIC) else divmod(a, b)


def _sum(frame: Frame, items: Any, start: Any = 0) -> Any:
    items = _all_items(frame, items)
    if not isinstance(items, GrowingList):
        return sum((as_number(x) if isinstance(x, torch.SymBool) else x for x in items), start)
    rows = items.stacked()
    if items.of_numbers:
        return start + rows.sum(0).item()
    dtype = torch.result_type(rows.new_empty(rows.shape[1:]), start)
    return start + rows.to(dtype).sum(0).to(dtype)


def _any(frame: Frame, items: Any, wanted: bool = True) -> Any:
    if has_late_length(items := resolved(items)):
        flags = (items if isinstance(items, Tensor) else _all_items(frame, items).stacked()) != 0
        sequences.taken_over(items)  # Python would have stopped at the first match.
        return truth((flags == wanted).any())
    found: Any = False
    pairs = (
        map(items.each, items.items)
        if isinstance(items, Generated)
        else ((lambda: True, lambda x=x: x) for x in items)
    )
    for test, value in pairs:
        check = functools.partial(_matches, frame, test, value, wanted)
        if (found := frame.either(found, check)) is True:
            break
    return found


def _matches(frame: Frame, test: Function, value: Function, wanted: bool) -> Any:
    return frame.both(test(), lambda: truth(value()) if wanted else negation(truth(value())))


def _all(frame: Frame, items: Any) -> Any:
    return negation(_any(frame, items, wanted=False))


def _extreme(plain: Function, symbolic: Function, beats: Function) -> Function:
    def extreme(frame: Frame, *args: Any, **kwargs: Any) -> Any:
        items = _all_items(frame, args[0]) if len(args) == 1 else args
        if isinstance(items, GrowingList) and not kwargs:
            rows = items.stacked()
            require(items.size() > 0, f"{plain.__name__}() of an empty sequence", ValueError)
            # No comparison with NaN holds, so Python keeps one that comes first and passes over the rest.
            best = getattr(torch.where(rows != rows, rows[:1], rows), plain.__name__)()
            return best.item() if items.of_numbers else best
        if kwargs or not any(map(is_traced, items)):
            return plain(items, **kwargs)
        return functools.reduce(functools.partial(better, frame), items)

    def better(frame: Frame, best: Any, other: Any) -> Any:
        if isinstance(best, Tensor) or isinstance(other, Tensor):
            return read(frame.choose(truth(beats(other, best)), lambda: other, lambda: best), "this result")
        return symbolic(best, other)

    return extreme


def _hasattr(owner: Any, name: Any) -> bool:
    return messages.refuse() if type(name) is formatting.StringFromData else hasattr(owner, name)


def _format(_: Frame, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    return formatting.format_method(method.__self__, *args, **kwargs)


def _join(_: Frame, method: Any, items: Any) -> Any:
    return formatting.join_method(method.__self__, items)


def _extend(frame: Frame, extend: Any, items: Any) -> None:
    """A plain list cannot take an unknown number of items, so a GrowingList takes its place."""
    if not has_late_length(items := resolved(items)):
        return extend(items)
    # The variable, the bound method and this call's argument.
    is_private = sys.getrefcount(extend.__self__) == 3
    cells = [cell for cell in frame.cells() if read_cell(cell) is extend.__self__]
    added = _all_items(frame, items)
    if not (is_private and cells):
        added.refuse()
    cells[0].cell_contents = extend.__self__ + added


def _attention(frame: Frame, *args: Any, **kwargs: Any) -> Any:
    """PyTorch takes only a plain bool for `is_causal`, which libraries work out from a length."""
    attend: Function = functools.partial(torch.nn.functional.scaled_dot_product_attention, *args, **kwargs)
    if not isinstance(is_causal := kwargs.get("is_causal"), torch.SymBool):
        return attend()
    return read(
        frame.choose(is_causal, lambda: attend(is_causal=True), lambda: attend(is_causal=False)), "attention"
    )


_FUNCTIONS: dict[Any, Function] = {
    bool: _converting(bool, truth),
    divmod: _divmod,
    enumerate: _counting(sequences.enumerate_),
    float: _converting(float, torch.sym_float),
    format: formatting.format_,
    hasattr: _hasattr,
    id: id_,
    int: _converting(int, torch.sym_int),
    isinstance: _isinstance,
    iter: sequences.iter_,
    itertools.count: sequences.count_,
    len: _len,
    math.ceil: _converting(math.ceil, math.ceil),
    math.floor: _converting(math.floor, math.floor),
    operator.index: _converting(operator.index, torch.sym_int),
    range: sequences.range_,
    repr: formatting.repr_,
    reversed: sequences.reversed_,
    str: formatting.str_,
    torch.chunk: lambda input, chunks, dim=0: sequences.chunk(input, chunks, dim),
    torch.split: lambda tensor, split_size_or_sections, dim=0: sequences.split(
        tensor, split_size_or_sections, dim
    ),
    torch.unbind: sequences.unbind,
    type: _type,
    zip: _counting(sequences.zip_),
    **{getattr(math, name): _math_function(name) for name in math_functions.MATH_FUNCTIONS},
}
_WITH_FRAME: dict[Any, Function] = {
    all: _all,
    any: _any,
    filter: _filter,
    getattr: lookups.getattr_,
    list: list_,
    map: _map,
    max: _extreme(max, torch.sym_max, operator.gt),
    min: _extreme(min, torch.sym_min, operator.lt),
    next: _next,
    sorted: _sorted,
    sum: _sum,
    torch.nn.functional.scaled_dot_product_attention: _attention,
    tuple: tuple_,
}
_METHODS: dict[str, Function] = {
    "chunk": sequences.chunk,
    "split": sequences.split,
    "tolist": sequences.tolist,
    "unbind": sequences.unbind,
}
_CONTAINER_METHODS: dict[str, Function] = {"list.extend": _extend, "str.format": _format, "str.join": _join}
_BY_IDENTITY = {id(function): substitute for function, substitute in _FUNCTIONS.items()}
_BY_IDENTITY_WITH_FRAME = {id(function): substitute for function, substitute in _WITH_FRAME.items()}


def callee(frame: Frame, function: Any) -> Any:
    if active.get(None) is None:
        return function
    if substitute := _BY_IDENTITY_WITH_FRAME.get(id(function)):
        return functools.partial(substitute, frame)
    if inspect.isroutine(function) and function.__name__ in _METHODS:
        receiver = getattr(function, "__self__", None)
        if isinstance(receiver, Tensor) and not receiver.is_nested:
            return functools.partial(_METHODS[function.__name__], receiver)
    if inspect.isbuiltin(function) and (method := _CONTAINER_METHODS.get(function.__qualname__)):
        return functools.partial(method, frame, function)
    if function is torch.cat or function is torch.stack:
        return lambda tensors, *args, **kwargs: function(
            _all_items(frame, tensors) if isinstance(tensors, Counted) else tensors, *args, **kwargs
        )
    return _BY_IDENTITY.get(id(function)) or arrays.substitute_for(function) or function
