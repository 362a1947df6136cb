"""Calls a package as its model was called: from nested arguments to flat inputs, and back for the result."""

from __future__ import annotations

import collections
import contextlib
import enum
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from latebind._package import literals
from latebind._package.checks import refusal
from latebind._package.container import Json
from latebind._torch_private.jagged import Jagged, is_jagged, jagged_from_parts, stored_values
from latebind._torch_private.programs import SUPPORTED_NODES


class Inputs(NamedTuple):
    flat: list[Any]
    jagged: list[Jagged]  # the rows of each jagged argument


# Appends what an argument holds.
Flatten = Callable[[Any, Inputs], None]
# Takes a result's outputs from an iterator, given the rows of the jagged arguments.
Build = Callable[[Iterator[Any], Sequence[Jagged]], Any]

_SEQUENCES: dict[str, Any] = {"tuple": tuple, "list": list, "deque": collections.deque}
_MAPPINGS: dict[str, Any] = {"dict": dict, "ordered_dict": collections.OrderedDict}


class Convention:
    def __init__(self, described: Json) -> None:
        arguments = described["arguments"]
        self._names = [argument["name"] for argument in arguments]
        self._positional = sum(not argument["keyword_only"] for argument in arguments)
        self._flatteners = [_flattener(argument["structure"], argument["name"]) for argument in arguments]
        is_flat = all(
            each["structure"] == {"kind": "value"} and not each["keyword_only"] for each in arguments
        )
        # With this many positional arguments and no others, the arguments are the inputs.
        self.direct_count = len(arguments) if is_flat else -1
        self.result = _result_builder(described["result"])

    def inputs(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Inputs:
        by_keyword = self._names[len(args) :]
        if len(args) > self._positional or kwargs.keys() != set(by_keyword):
            given = ", ".join([*("_" for _ in args), *(f"{name}=_" for name in kwargs)])
            raise TypeError(f"the package takes the arguments ({self}), but was called with ({given})")
        inputs = Inputs([], [])
        for flatten, value in zip(self._flatteners, (*args, *map(kwargs.get, by_keyword)), strict=True):
            flatten(value, inputs)
        return inputs

    def __str__(self) -> str:
        keywords = self._names[self._positional :]
        return ", ".join([*self._names[: self._positional], *(["*", *keywords] if keywords else [])])


# Arguments


def _refuse(name: str, expected: str, got: object, error: type[Exception] = TypeError) -> Exception:
    return refusal(name, expected, got, error)


def _flattener(node: Json, name: str) -> Flatten:
    if node["kind"] == "value":
        return lambda value, inputs: inputs.flat.append(value)
    if node["kind"] == "constant":
        return functools.partial(_check_constant, name, literals.decode(node["value"]))
    if node["kind"] == "jagged":
        return functools.partial(_flatten_jagged, name, node["ragged_dim"], node["has_lengths"])
    keys = literals.decode(node["keys"]) if "keys" in node else range(len(node["items"]))
    flatteners = [_flattener(item, f"{name}.{key}") for key, item in zip(keys, node["items"], strict=True)]

    def flatten(value: Any, inputs: Inputs) -> None:
        for flatten_item, item in zip(flatteners, _items(node, name, keys, value), strict=True):
            flatten_item(item, inputs)

    return flatten


def _items(node: Json, name: str, keys: Sequence[Any], value: Any) -> Sequence[Any]:
    """A mapping or a sequence may stand for a class, which the loading process need not have."""
    kind, registered = node["kind"], SUPPORTED_NODES.get(type(value))
    if kind == "class" and registered and literals.qualified_name(type(value)) == node["class"]:
        items, context = registered.flatten_fn(value)
        if literals.encode(context) != node["context"] or len(items) != len(keys):
            raise _refuse(name, f"the fields {literals.decode(node['context'])}", context)
        return items
    if kind not in _SEQUENCES and isinstance(value, Mapping):
        if value.keys() != set(keys):
            raise _refuse(name, f"the keys {list(keys)}", list(value))
        return [value[key] for key in keys]
    if kind not in _MAPPINGS and isinstance(value, tuple | list | collections.deque):
        if len(value) != len(keys):
            raise _refuse(name, f"{len(keys)} items", len(value))
        return value
    raise _refuse(name, f"a {node.get('class', kind)}", type(value).__name__)


def _check_constant(name: str, expected: Any, value: Any, inputs: Inputs) -> None:
    plain = value.value if isinstance(value, enum.Enum) else value
    # The two may be NaN.
    if isinstance(plain, torch.Tensor) or not (plain == expected or repr(plain) == repr(expected)):
        got = "a tensor" if isinstance(plain, torch.Tensor) else repr(value)
        raise _refuse(name, f"{expected!r}, which it was exported with", got, ValueError)


def _flatten_jagged(name: str, ragged_dim: int, has_lengths: bool, value: Any, inputs: Inputs) -> None:
    if not is_jagged(value):
        raise _refuse(name, "a jagged nested tensor", type(value).__name__)
    rows = Jagged.of(value)
    if rows.ragged_dim != ragged_dim:
        raise _refuse(
            name, f"dimension {ragged_dim} to be ragged", f"dimension {rows.ragged_dim}", ValueError
        )
    if rows.lengths is not None and not has_lengths:
        raise _refuse(name, "rows with no holes between them", "a tensor with lengths", ValueError)
    inputs.flat.extend([stored_values(value), rows.offsets, *([rows.row_lengths()] if has_lengths else [])])
    inputs.jagged.append(rows)


# Results


def _result_builder(node: Json) -> Callable[[list[Any], Sequence[Jagged]], Any]:
    if node["kind"] == "value":
        return lambda outputs, _: outputs[0]
    if node["kind"] == "tuple" and all(item["kind"] == "value" for item in node["items"]):
        return lambda outputs, _: tuple(outputs)
    build = _builder(node)
    return lambda outputs, given: build(iter(outputs), given)


def _builder(node: Json) -> Build:
    if node["kind"] == "value":
        return lambda outputs, _: next(outputs)
    if node["kind"] == "constant":
        constant = literals.decode(node["value"])
        return lambda *_: constant
    if node["kind"] == "jagged":
        return functools.partial(_build_jagged, node["ragged_dim"], node["has_lengths"])
    builders, assemble = list(map(_builder, node["items"])), _assembler(node)
    return lambda outputs, given: assemble([build(outputs, given) for build in builders])


def _build_jagged(ragged_dim: int, has_lengths: bool, outputs: Iterator[Any], given: Sequence[Jagged]) -> Any:
    values, offsets, lengths = next(outputs), next(outputs), next(outputs) if has_lengths else None
    # As in eager, it keeps the longest row that an argument has cached, which sets the width of padding.
    cache = next((rows.cache for rows in given if rows.offsets is offsets and rows.lengths is lengths), {})
    return jagged_from_parts(values, Jagged(offsets, lengths, ragged_dim, cache))


def _assembler(node: Json) -> Callable[[list[Any]], Any]:
    """A class is used if this process has it already. A package never causes an import."""
    kind = node["kind"]
    if kind in _SEQUENCES:
        return _SEQUENCES[kind]
    keys = literals.decode(node["keys"])
    if kind in _MAPPINGS:
        return lambda items: _MAPPINGS[kind](zip(keys, items, strict=True))
    if kind == "namedtuple":
        return _named_tuple(node["class"], keys)._make
    # The last, since a class that is defined again is registered again.
    for candidate, registered in reversed(SUPPORTED_NODES.items()):
        if literals.qualified_name(candidate) == node["class"]:
            context = literals.decode(node["context"])
            return lambda items: registered.unflatten_fn(items, context)
    return lambda items: Fields(zip(keys, items, strict=True))


def _named_tuple(name: str, fields: list[str]) -> Any:
    module, _, path = name.partition(":")
    with contextlib.suppress(AttributeError):
        found: Any = functools.reduce(inspect.getattr_static, path.split("."), sys.modules.get(module))
        if isinstance(found, type) and issubclass(found, tuple) and list(found._fields) == fields:  # type: ignore[attr-defined]
            return found
    return collections.namedtuple(path.rpartition(".")[2], fields, rename=True)


class Fields(dict[Any, Any]):
    """Stands for a result whose class this process has not imported. Its keys are also attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]
