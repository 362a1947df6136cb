"""The passes, in the order that they run. Each changes the program in place."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from latebind.lowering import ir
from latebind.lowering.passes.conflicts import resolve_conflicts
from latebind.lowering.passes.copies import elide_copies
from latebind.lowering.passes.dead_code import remove_dead_code
from latebind.lowering.passes.empty_loops import guard_hoisted_loads
from latebind.lowering.passes.epilogues import fold_epilogues
from latebind.lowering.passes.filters import fuse_filters, short_circuit_filters
from latebind.lowering.passes.hoisting import hoist_sizes
from latebind.lowering.passes.inlining import inline_maps
from latebind.lowering.passes.layouts import choose_layouts
from latebind.lowering.passes.memory import plan_memory
from latebind.lowering.passes.merging import merge_maps
from latebind.lowering.passes.packing import pack_operands
from latebind.lowering.passes.quantised import use_int8_kernels
from latebind.lowering.passes.reductions import shape_reductions
from latebind.lowering.passes.scalars import keep_scalars_in_kernels
from latebind.lowering.passes.thresholds import move_thresholds
from latebind.lowering.passes.weighted_sums import defer_normalisers


@dataclass(frozen=True)
class Tuning:
    """What a target prefers."""

    # Run every scatter that a filter feeds over all rows, under the predicate.
    mask_scatters: bool = False
    # About how many elements one part of a split reduction reads.
    reduction_chunk: int = 8192
    # The points of a scatter run in any order, and the host waits for every size that it reads.
    is_device: bool = False
    # On a device: sums of floats must round the same way in every run.
    deterministic: bool = False


def fuse_maps(program: ir.Program) -> None:
    remove_dead_code(program)
    inline_maps(program)
    while merge_maps(program):  # What two maps shared has one reader once they are merged.
        remove_dead_code(program)
        inline_maps(program)


def optimise(
    program: ir.Program,
    tuning: Tuning | None = None,
    after: Callable[[str, ir.Program], None] = lambda name, program: None,
) -> None:
    """Runs every pass, calling `after` with the name of each stage that has ended."""
    tuning = tuning or Tuning()
    if not tuning.is_device:
        use_int8_kernels(program)
    fuse_maps(program)
    after("fuse_maps", program)
    while fuse_filters(program, tuning.mask_scatters) | keep_scalars_in_kernels(program):
        fuse_maps(program)
    after("fuse_filters", program)
    move_thresholds(program)
    short_circuit_filters(program)
    defer_normalisers(program)
    if tuning.is_device:
        resolve_conflicts(program, tuning.deterministic)
        remove_dead_code(program)
        hoist_sizes(program)
        after("prepare_for_device", program)
    choose_layouts(program)
    if not tuning.is_device:
        fold_epilogues(program)
        pack_operands(program)
    guard_hoisted_loads(program)
    shape_reductions(program, tuning.reduction_chunk)
    after("shape_reductions", program)
    elide_copies(program)
    after("elide_copies", program)
    plan_memory(program)
    after("plan_memory", program)
