"""The parts of `torch.export` that have no public name: specs, ranges and the program's constructor."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch._export.verifier import TrainingIRVerifier
from torch.export import Dim, ExportedProgram, dynamic_shapes
from torch.export.exported_program import ModuleCallEntry
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP
from torch.utils._pytree import SUPPORTED_NODES, TreeSpec, tree_flatten_with_path

__all__ = ["SUPPORTED_NODES", "TreeSpec", "tree_flatten_with_path"]


@dataclass(frozen=True)
class Declared:
    """A dynamic size `scale * n + offset`. Sizes with one name share `n`; a hint such as AUTO has none."""

    name: str | None = None
    low: int = 0
    high: int | None = None
    scale: int = 1
    offset: int = 0
    # Whether tracing may restrict it, and whether to a single value.
    may_narrow: bool = True
    may_fix: bool = True


def declared_size(spec: object) -> Declared | None:
    """What one entry of `dynamic_shapes` says; None for a static size."""
    if isinstance(spec, dynamic_shapes._DimHint):
        kind = spec.type.name
        return None if kind == "STATIC" else Declared(None, spec.min or 0, spec.max, may_fix=kind == "AUTO")
    if spec is None or isinstance(spec, int | dynamic_shapes._StaticDim):
        return None
    if not isinstance(spec, Dim):
        raise TypeError(f"dynamic_shapes takes Dim, int or None for a size, but got {spec!r}")
    root, formula = getattr(spec, "root", spec), getattr(spec, "fn", lambda n: n)
    scale, offset = int(formula(1) - formula(0)), int(formula(0))
    return Declared(root.__name__, root.min, _finite(root.max), scale, offset, False, False)


def _finite(bound: Any) -> int | None:
    return int(bound) if sympy.sympify(bound).is_Integer else None


def specs_by_leaf(signature: inspect.Signature, in_spec: TreeSpec, shapes: Any) -> list[Any]:
    """The entry of `dynamic_shapes` for each leaf of the arguments."""
    specs: list[Any] = [None] * in_spec.num_leaves
    if shapes:
        args, kwargs = in_spec.unflatten(range(len(specs)))
        bound: Any = dict(signature.bind(*args, **kwargs).arguments)
        if isinstance(shapes, dict):
            rest = [
                name for name in bound if signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD
            ]
            if rest and rest[0] not in shapes:
                bound |= bound.pop(rest[0])
        else:
            bound = type(shapes)(bound.values())
        dynamic_shapes._tree_map_with_path(
            lambda _, leaf, spec: specs.__setitem__(leaf, spec), bound, shapes, tree_name="inputs"
        )
    return specs


def size_ranges(program: ExportedProgram) -> dict[str, tuple[int, int | None]]:
    return {
        symbol.name: (_finite(bounds.lower) or 0, _finite(bounds.upper))
        for symbol, bounds in program.range_constraints.items()
        if symbol.is_Symbol
    }


def guards_of(program: ExportedProgram) -> dict[str, Callable[[Mapping[str, Any]], Any]]:
    """What `torch.export` assumed of the inputs, as functions of the arguments by name."""
    names = {**SYMPY_INTERP, "max": torch.sym_max, "min": torch.sym_min}
    return {code: eval(f"lambda L: {code}", names) for code in getattr(program, "_guards_code", ())}


def new_program(
    module: torch.fx.GraphModule,
    signature: Any,
    tensors: tuple[dict[str, Any], dict[str, Any]],
    ranges: Mapping[Any, Any],
    calls: Sequence[ModuleCallEntry],
    example: Any,
) -> ExportedProgram:
    """In the dialect that `torch.export.export` gives, which lets a graph write to its inputs."""
    state, constants = tensors
    program = ExportedProgram(
        module,
        module.graph,
        signature,
        state,
        dict(ranges),
        list(calls),
        example,
        constants,
        verifiers=[TrainingIRVerifier],
    )
    # The graph holds every check. The only guards are on ragged sizes, which are names and not numbers.
    program._guards_code = []
    return program


def rename(node: torch.fx.Node, name: str) -> None:
    node._rename(name)
