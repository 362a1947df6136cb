"""Plans a .pte's memory. ExecuTorch wants a bound on each input and output, and only those need one."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import sympy
import torch

from latebind._export.flatten import Dimension, FlatProgram, UserInput
from latebind._mobile.pte import LARGEST_SIZE
from latebind._package.container import Json
from latebind.lowering.errors import CompileError
from latebind.lowering.tensor_ir import ir
from latebind.lowering.tensor_ir.bounds import ProgramBounds
from latebind.lowering.tensor_ir.expr import Expr
from latebind.lowering.tensor_ir.intervals import Interval
from latebind.lowering.tensor_ir.sizes import Symbol
from latebind.lowering.tensor_ir.values import Value

Capacity: TypeAlias = int | Mapping[Any, int] | None

_DEFAULT_BYTES = 16 << 20
_MOST_PROVEN_BYTES = 256 << 20
_ALIGNMENT = 64


def require_maxima(flat: FlatProgram) -> None:
    """The parts of a jagged argument are exempt, since `dynamic_shapes` cannot describe them."""
    unbounded = [
        (each.name, dim, flat.dim_names.get(size.name))
        for each in flat.inputs
        if isinstance(each, UserInput) and each.part == "tensor"
        for dim, size in enumerate(each.shape)
        if isinstance(size, Dimension) and flat.ranges.get(size.name, (0, None))[1] is None
    ]
    if unbounded:
        lines = [
            f"  dimension {dim} of {argument!r}" + (f", which is Dim({name!r})" if name else "")
            for argument, dim, name in unbounded
        ]
        name = next((name for *_, name in unbounded if name), None)
        example = f"Dim({name!r}, max=1024)" if name else "Dim.DYNAMIC(max=1024)"
        raise CompileError(
            "\n".join(
                ["ExecuTorch needs a maximum for each dimension of an input, but these have none:", *lines]
            ),
            advice=f"Export with a maximum in dynamic_shapes, such as {example}.",
        )


def _range(signature: Json, extent: int | Json) -> tuple[float, float]:
    if isinstance(extent, int):
        return extent, extent
    declared = signature["dimensions"][extent["dimension"]]
    low = -math.inf if declared["min"] is None else declared["min"]
    high = math.inf if declared["max"] is None else declared["max"]
    return low * extent["scale"] + extent["offset"], high * extent["scale"] + extent["offset"]


def input_sizes(signature: Json) -> list[list[int]]:
    """The largest sizes of each input. They cost no memory, since the delegate reads the caller's."""
    listed = []
    for each in signature["inputs"]:
        largest = [int(min(_range(signature, extent)[1], LARGEST_SIZE)) for extent in each["shape"]]
        varying = [dim for dim, extent in enumerate(each["shape"]) if not isinstance(extent, int)]
        while varying and math.prod(largest) > 2**56:  # ExecuTorch refuses a size in bytes that overflows.
            largest[max(varying, key=largest.__getitem__)] //= 2
        listed.append(largest)
    return listed


def plan_outputs(signature: Json, program: ir.Program, capacities: Mapping[Any, int]) -> list[Json]:
    """Each output's room: its `capacity`, the `basis` for it, its largest `sizes`, `offset` and `bytes`."""
    bounds = ProgramBounds(program, _input_ranges(signature, program))
    # New values of the state follow the outputs. They stay in the delegate, and need no room.
    computed = [output for output in program.body.yielded if isinstance(output, Value | Expr)]
    # What each tensor was first seen as, so that Python can return the same object.
    seen = {
        program.body.params[each["argument"]]: n
        for n, each in enumerate(signature["inputs"])
        if each["value"] is None and not each["mutated"]
    }
    rooms: list[Json] = []
    for position, (described, output) in enumerate(zip(signature["outputs"], computed, strict=False)):
        if isinstance(output, Value):
            highs = [bounds.of_size(size).high for size in output.shape]
            largest = [math.inf if high is None else max(int(high), 0) for high in highs]
            room = _room(described, largest, capacities.get(described["name"]), capacities.get(None))
            room["same_as"] = seen.get(output)  # counting the inputs, then the outputs
            seen.setdefault(output, len(signature["inputs"]) + position)
        else:
            room = {"basis": "fixed", "capacity": 1, "sizes": [], "bytes": 0, "same_as": None}
        rooms.append(room | {"offset": planned_bytes(rooms)})
    return rooms


def planned_bytes(rooms: Sequence[Json]) -> int:
    end = rooms[-1]["offset"] + rooms[-1]["bytes"] if rooms else 0
    return end + -end % _ALIGNMENT


def checked_capacities(capacity: Capacity, outputs: Sequence[Json]) -> Mapping[Any, int]:
    capacities = {} if capacity is None else capacity if isinstance(capacity, Mapping) else {None: capacity}
    names = [each["name"] for each in outputs if None in each["shape"]]
    for name, rows in capacities.items():
        if name is not None and name not in names:
            varying = ", ".join(map(repr, names)) or "none"
            raise ValueError(f"capacity names {name!r}, but the outputs whose size varies are: {varying}")
        if type(rows) is not int or not 1 <= rows <= LARGEST_SIZE:
            raise ValueError(f"a capacity must be an integer from 1 to {LARGEST_SIZE}, but got {rows!r}")
    return capacities


def _input_ranges(signature: Json, program: ir.Program) -> dict[Symbol, Interval]:
    ranges: dict[Symbol, Interval] = {}
    for each in signature["inputs"]:
        param = program.body.params[each["argument"]]
        pairs = (
            zip(param.shape, each["shape"], strict=True)
            if isinstance(param, Value)
            else [(param, each["value"])]
        )
        for size, extent in pairs:
            if isinstance(size, Symbol):
                ends = _range(signature, extent)
                ranges[size] = Interval(*(None if math.isinf(end) else sympy.Integer(end) for end in ends))
    return ranges


def _room(described: Json, largest: Sequence[float], own: int | None, default: int | None) -> Json:
    shape = described["shape"]
    varying = [dim for dim, size in enumerate(shape) if size is None]
    row_bytes = (
        math.prod(size for size in shape if size is not None) * getattr(torch, described["dtype"]).itemsize
    )
    proven = math.prod(largest[dim] for dim in varying) if all(largest[dim] for dim in varying) else 0
    is_bounded = max(largest, default=0) <= LARGEST_SIZE
    if not varying or (
        is_bounded and (proven * row_bytes <= _MOST_PROVEN_BYTES if own is None else proven <= own)
    ):
        if not is_bounded:
            raise CompileError(f"{described['name']!r} has the sizes {shape}, which ExecuTorch cannot hold.")
        basis, rows, sizes = "proven" if varying else "fixed", int(proven), list(map(int, largest))
    else:
        basis = "set" if own or default else "default" if math.inf in largest else "too large"
        budget = _DEFAULT_BYTES if basis == "default" else _MOST_PROVEN_BYTES
        rows = int(min(own or default or max(budget // max(row_bytes, 1), 1), proven or 1))
        # ExecuTorch limits only the product of the sizes.
        sizes = [rows if dim == varying[0] else 1 if size is None else size for dim, size in enumerate(shape)]
    return {"basis": basis, "capacity": rows, "sizes": sizes, "bytes": rows * row_bytes}
