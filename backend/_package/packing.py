"""Tells the host which weights it may drop once matrix products have packed them."""

from __future__ import annotations

from collections.abc import Sequence

from latebind._package.container import Json
from latebind.lowering.analysis.packed_weights import packed_parts
from latebind.lowering.tensor_ir import ir
from latebind.lowering.tensor_ir.values import Part


def count_packings(methods: Sequence[tuple[Json, ir.Program]]) -> None:
    """Sets `packings` for each weight that no method reads in any other way. Tied weights count as one."""
    parts: dict[int, set[tuple[str, Part | None]]] = {}
    weights = []
    for described, program in methods:
        by_storage = packed_parts(program)
        for weight in described["weights"]:
            if weight["data"]["size"] and not weight["state"]:
                read = by_storage.get(program.body.params[weight["argument"]].storage, ())
                parts.setdefault(weight["data"]["offset"], set()).update((weight["dtype"], x) for x in read)
                weights.append(weight)
    for weight in weights:
        found = parts[weight["data"]["offset"]]
        if found and all(part is not None for _, part in found):
            weight["packings"] = len(found)
