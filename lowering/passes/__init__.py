"""The passes of each target, in the order that they run. Each changes the program in place."""

from __future__ import annotations

from collections.abc import Callable, Sequence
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


# Hears the name of each step that has ended, and sees the program that it left.
Listener = Callable[[str, ir.Program], None]


class Pass:
    """A function of the program, with any further arguments. It is named after the function."""

    def __init__(self, function: Callable[..., bool | None], *arguments: object) -> None:
        self.name, self.function, self.arguments = function.__name__, function, arguments

    def run(self, program: ir.Program, after: Listener) -> bool | None:
        changed = self.function(program, *self.arguments)
        after(self.name, program)
        return changed


@dataclass(frozen=True)
class Repeat:
    """Runs `passes` until none returns True for a change, and `cleanup` after each round that made one."""

    name: str
    passes: Sequence[Pass]
    cleanup: Sequence[Pass | Repeat]

    def run(self, program: ir.Program, after: Listener) -> None:
        def after_inner(name: str, program: ir.Program) -> None:
            after(f"{self.name}/{name}", program)

        while True:
            changes = [each.run(program, after_inner) for each in self.passes]
            if not any(changes):
                break
            for step in self.cleanup:
                step.run(program, after_inner)
        after(self.name, program)


def cpu_passes(tuning: Tuning) -> list[Pass | Repeat]:
    return [
        Pass(use_int8_kernels),
        *_fusion(tuning),
        Pass(choose_layouts),
        Pass(fold_epilogues),
        Pass(pack_operands),
        *_planning(tuning),
    ]


def device_passes(tuning: Tuning) -> list[Pass | Repeat]:
    return [
        *_fusion(tuning),
        Pass(resolve_conflicts, tuning.deterministic),
        Pass(remove_dead_code),
        Pass(hoist_sizes),
        Pass(choose_layouts),
        *_planning(tuning),
    ]


def _map_fusion() -> list[Pass | Repeat]:
    inlining = [Pass(remove_dead_code), Pass(inline_maps)]
    # What two maps shared has one reader once they are merged.
    return [*inlining, Repeat("fuse_maps", [Pass(merge_maps)], cleanup=inlining)]


def _fusion(tuning: Tuning) -> list[Pass | Repeat]:
    filters = [Pass(fuse_filters, tuning.mask_scatters), Pass(keep_scalars_in_kernels)]
    return [
        *_map_fusion(),
        Repeat("fuse_filters", filters, cleanup=_map_fusion()),
        Pass(move_thresholds),
        Pass(short_circuit_filters),
        Pass(defer_normalisers),
    ]


def _planning(tuning: Tuning) -> list[Pass | Repeat]:
    return [
        Pass(guard_hoisted_loads),
        Pass(shape_reductions, tuning.reduction_chunk),
        Pass(elide_copies),
        Pass(plan_memory),
    ]


def _ignore(name: str, program: ir.Program) -> None:
    pass


def fuse_maps(program: ir.Program) -> None:
    """Runs only the first passes, which fuse maps into their readers."""
    for step in _map_fusion():
        step.run(program, _ignore)


def optimise(program: ir.Program, tuning: Tuning | None = None, after: Listener = _ignore) -> None:
    """Runs the target's passes. A step inside a `Repeat` is reported as `outer/inner`."""
    tuning = tuning or Tuning()
    for step in device_passes(tuning) if tuning.is_device else cpu_passes(tuning):
        step.run(program, after)
