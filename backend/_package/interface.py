"""Describes a lowered program for a manifest: its signature, its calling convention and its weights."""

from __future__ import annotations

import ctypes
import dataclasses
from collections import OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch

from latebind._boundary import dense
from latebind._export.flatten import Dimension, FlatProgram, JaggedLayout, State, UserInput, Weight
from latebind._package import literals
from latebind._package.checks import dtype_name
from latebind._package.container import Blobs, Json
from latebind._torch_private.programs import TreeSpec
from latebind.codegen.cpp.syntax import ABI_DTYPES
from latebind.lowering.errors import CompileError
from latebind.lowering.tensor_ir import ir
from latebind.lowering.tensor_ir.expr import Expr
from latebind.lowering.tensor_ir.values import Value

_MOST_DIMENSIONS = 16  # LBP_MAX_RANK
_SEQUENCES = {tuple: "tuple", list: "list", deque: "deque"}
_MAPPINGS = {dict: "dict", OrderedDict: "ordered_dict", defaultdict: "dict"}


def describe(flat: FlatProgram, program: ir.Program, argument_names: Sequence[str]) -> tuple[Json, Json]:
    """The signature, which every host checks, and the calling convention, which Python keeps."""
    inputs, outputs = _Inputs(flat), _Outputs(flat, program)
    positional, keywords = flat.in_spec.children()
    count = positional.num_children
    names = [argument_names[n] if n < len(argument_names) else f"arg{n}" for n in range(count)]
    arguments = [
        {"name": name, "keyword_only": position >= count, "structure": _structure(spec, name, inputs.add)}
        for position, (name, spec) in enumerate(
            zip([*names, *keywords.context], [*positional.children(), *keywords.children()], strict=True)
        )
    ]
    result = _structure(flat.out_spec, "output", outputs.add)
    signature = {
        "argument_count": len(program.body.params),
        "dimensions": [inputs.range_of(name) for name in inputs.dimensions],
        "inputs": inputs.described,
        "outputs": outputs.described,
    }
    return signature, {"arguments": arguments, "result": result}


def _structure(spec: TreeSpec, name: str, add_leaf: Callable[[str], Json]) -> Json:
    if spec.is_leaf():
        return add_leaf(name)
    keys: Sequence[Any] = range(spec.num_children)
    node: Json
    if spec.type in _SEQUENCES:
        node = {"kind": _SEQUENCES[spec.type]}
    elif spec.type in _MAPPINGS:
        keys = spec.context[1] if spec.type is defaultdict else spec.context
        node = {"kind": _MAPPINGS[spec.type], "keys": literals.encode(list(keys))}
    elif spec.type is namedtuple:
        keys = spec.context._fields
        node = {"kind": "namedtuple", "class": literals.qualified_name(spec.context), "keys": list(keys)}
    else:
        keys = _field_names(spec) or keys
        node = {
            "kind": "class",
            "class": literals.qualified_name(spec.type),
            "context": literals.encode(spec.context),
            "keys": list(keys),
        }
    children = zip(keys, spec.children(), strict=True)
    return node | {"items": [_structure(child, f"{name}.{key}", add_leaf) for key, child in children]}


def _field_names(spec: TreeSpec) -> Sequence[str] | None:
    """A registered class keeps them in its context, as it sees fit."""
    nested = spec.context[:1] if isinstance(spec.context, list | tuple) else []
    declared = (
        [field.name for field in dataclasses.fields(spec.type)] if dataclasses.is_dataclass(spec.type) else []
    )
    for names in (spec.context, *nested, declared, getattr(spec.type, "__match_args__", None)):
        if isinstance(names, list | tuple) and [*map(type, names)] == [str] * spec.num_children:
            return names
    return None


def _jagged(layout: JaggedLayout) -> Json:
    return {"kind": "jagged", "ragged_dim": layout.ragged_dim, "has_lengths": layout.has_lengths}


def _constant(value: Any) -> Json:
    return {"kind": "constant", "value": literals.encode(value)}


def _tensor(name: str, dtype: torch.dtype, shape: list[Any]) -> Json:
    if dtype not in ABI_DTYPES:
        raise CompileError(
            f"latebind cannot package {name!r}, which has dtype {dtype_name(dtype)}.",
            advice=f"Inputs and outputs may be {', '.join(map(dtype_name, ABI_DTYPES))}.",
        )
    if len(shape) > _MOST_DIMENSIONS:
        raise CompileError(
            f"latebind takes up to {_MOST_DIMENSIONS} dimensions, but {name!r} has {len(shape)}."
        )
    return {"name": name, "dtype": dtype_name(dtype), "shape": shape}


class _Inputs:
    def __init__(self, flat: FlatProgram) -> None:
        self.flat, self.leaf = flat, -1
        self.described: list[Json] = []
        self.dimensions: dict[str, int] = {}
        self.sizes: set[str] = set()  # the dimensions that some tensor has
        self.parts: dict[int, list[tuple[int, UserInput]]] = defaultdict(list)
        for argument, each in enumerate(flat.inputs):
            if isinstance(each, UserInput):
                self.parts[each.leaf].append((argument, each))

    def add(self, name: str) -> Json:
        """Takes the next leaf of the arguments."""
        self.leaf += 1
        layout = self.flat.jagged_inputs.get(self.leaf)
        for argument, each in self.parts[self.leaf]:
            if each.part == "constant":
                return _constant(each.value)
            self.sizes.update(size.name for size in each.shape if isinstance(size, Dimension))
            shape = list(map(self.extent, each.shape))
            tensor = _tensor(f"{name}.{each.part}" if layout else name, each.dtype or torch.int64, shape)
            value = self.extent(each.value) if each.part == "integer" else None
            tensor |= {"value": value, "mutated": each.mutated, "argument": argument}
            if each.not_contiguous:
                tensor["not_contiguous"] = each.not_contiguous
            self.described.append(tensor)
        return _jagged(layout) if layout else {"kind": "value"}

    def extent(self, size: int | Dimension) -> int | Json:
        if isinstance(size, int):
            return size
        dimension = self.dimensions.setdefault(size.name, len(self.dimensions))
        return {"dimension": dimension, "scale": size.scale, "offset": size.offset}

    def range_of(self, name: str) -> Json:
        low, high = self.flat.ranges.get(name, (0 if name in self.sizes else None, None))
        return {"min": low, "max": high if high is None else min(high, 2**63 - 1)}


class _Outputs:
    def __init__(self, flat: FlatProgram, program: ir.Program) -> None:
        self.flat, self.leaf = flat, -1
        self.yielded: Iterator[Any] = iter(program.body.yielded)
        self.described: list[Json] = []

    def add(self, name: str) -> Json:
        """Takes the next leaf of the result."""
        self.leaf += 1
        if layout := self.flat.jagged_outputs.get(self.leaf):
            for part in ("values", "offsets", "lengths")[: 2 + layout.has_lengths]:
                self.add_computed(f"{name}.{part}", next(self.yielded))
            return _jagged(layout)
        if not isinstance(output := next(self.yielded), Value | Expr):
            return _constant(output)
        self.add_computed(name, output)
        return {"kind": "value"}

    def add_computed(self, name: str, output: Value | Expr) -> None:
        if isinstance(output, Value):
            shape = [int(size) if size.is_Integer else None for size in output.shape]
            self.described.append(_tensor(name, output.dtype, shape) | {"is_number": False})
            return
        widest = torch.float64 if output.dtype.is_floating_point else torch.int64
        dtype = torch.bool if output.dtype == torch.bool else widest
        self.described.append(_tensor(name, dtype, []) | {"is_number": True})


def add_weights(flat: FlatProgram, program: ir.Program, blobs: Blobs, spared: Collection[int]) -> list[Json]:
    """Stores every argument of the program that is not the caller's. Tied weights are stored once.

    `spared` are the arguments of the state that the host need not back up before a call.
    """
    constants = (Weight(f"constant{n}", each) for n, each in enumerate(program.constants))
    weights = []
    for argument, each in enumerate([*flat.inputs, *constants]):
        if isinstance(each, UserInput):
            continue
        tensor, is_state = each.tensor, isinstance(each, State)
        require_data(tensor, each.name)
        data = _memory_of(dense.resolved(tensor).detach().cpu().contiguous())
        described: Json = {"name": each.name, "dtype": dtype_name(tensor.dtype), "shape": list(tensor.shape)}
        if isinstance(each, State):
            described |= {"backup": argument not in spared, **_resizing(each, program, blobs)}
        place = blobs.add_once((ctypes.addressof(data), len(data), is_state), memoryview(data))
        weights.append(described | {"state": is_state, "argument": argument, "data": place})
    return weights


def _resizing(state: State, program: ir.Program, blobs: Blobs) -> Json:
    if not state.varying_dims:
        return {}
    _tensor(state.name, state.tensor.dtype, list(state.tensor.shape))  # The host has to know its layout.
    slot = blobs.slots.setdefault(id(state.tensor), len(blobs.slots))
    described = {"varying_dims": list(state.varying_dims), "slot": slot}
    if state.output is not None:  # The program does not return its constant results.
        described["output"] = sum(isinstance(x, Value | Expr) for x in program.body.yielded[: state.output])
    return described


def require_data(tensor: torch.Tensor, name: str) -> None:
    if problem := dense.obstacle(tensor):
        raise CompileError(
            f"latebind cannot package {name!r}, which is {problem}.",
            advice="Give the model plain dense weights, and export it again.",
        )


def _memory_of(tensor: torch.Tensor) -> ctypes.Array[ctypes.c_char]:
    """Not a copy, since weights may fill most of the machine."""
    memory: Any = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
    memory.owner = tensor
    return memory
