"""The passes of each target, in the order that they run. Each changes the program in place."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from latebind.lowering.passes.conflicts import resolve_conflicts
from latebind.lowering.passes.copies import elide_copies
from latebind.lowering.passes.dead_code import remove_dead_code
from latebind.lowering.passes.demanded_rows import compute_demanded_rows
from latebind.lowering.passes.devices import move_to_readers
from latebind.lowering.passes.empty_loops import guard_hoisted_loads
from latebind.lowering.passes.epilogues import fold_epilogues
from latebind.lowering.passes.filters import fuse_filters, short_circuit_filters
from latebind.lowering.passes.growing import grow_in_place, read_grown_buffers
from latebind.lowering.passes.half_precision import multiply_in_bfloat16
from latebind.lowering.passes.hoisting import hoist_sizes
from latebind.lowering.passes.inlining import inline_maps
from latebind.lowering.passes.interleaving import interleave_experts
from latebind.lowering.passes.layouts import choose_layouts
from latebind.lowering.passes.long_rows import split_long_rows
from latebind.lowering.passes.memory_planning import plan_memory
from latebind.lowering.passes.merging import merge_maps
from latebind.lowering.passes.narrow_weights import widen_in_registers
from latebind.lowering.passes.packing import pack_operands
from latebind.lowering.passes.quantised import use_int8_kernels
from latebind.lowering.passes.reductions import shape_reductions
from latebind.lowering.passes.scalars import keep_scalars_in_kernels
from latebind.lowering.passes.thresholds import move_thresholds
from latebind.lowering.passes.weighted_sums import defer_normalisers
from latebind.lowering.targets import CPP, Target
from latebind.lowering.tensor_ir import ir

# Hears the name of each step that has ended, and sees the program that it left.
Observer = Callable[[str, ir.Program], None]


class Pass:
    """A function of the program, with any further arguments. It is named after the function.

    A program is wrong, or cannot be printed, without a `required` pass. The others only make it faster.
    """

    def __init__(
        self, function: Callable[..., bool | None], *arguments: object, required: bool = False
    ) -> None:
        self.name, self.function, self.arguments = function.__name__, function, arguments
        self.required = required

    def run(self, program: ir.Program, after: Observer) -> bool | None:
        changed = self.function(program, *self.arguments)
        after(self.name, program)
        return changed


@dataclass(frozen=True)
class Repeat:
    """Runs `passes` until none returns True for a change, and `cleanup` after each round that made one."""

    name: str
    passes: Sequence[Step]
    cleanup: Sequence[Step]

    def run(self, program: ir.Program, after: Observer) -> None:
        def after_inner(name: str, program: ir.Program) -> None:
            after(f"{self.name}/{name}", program)

        while True:
            changes = [each.run(program, after_inner) for each in self.passes]
            if not any(changes):
                break
            for step in self.cleanup:
                step.run(program, after_inner)
        after(self.name, program)


Step = Pass | Repeat


def steps_for(target: Target) -> list[Step]:
    return _gpu_steps(target) if target.is_gpu else _cpu_steps(target)


def _cpu_steps(target: Target) -> list[Step]:
    return [
        Pass(use_int8_kernels),
        *_demand(by_masks=True),
        Pass(widen_in_registers),
        Pass(multiply_in_bfloat16),
        Pass(grow_in_place),
        *_fusion(mask_scatters=False),
        Pass(read_grown_buffers),
        Pass(choose_layouts, required=True),
        Pass(fold_epilogues),
        Pass(pack_operands),
        *_planning(target),
    ]


def _gpu_steps(target: Target) -> list[Step]:
    return [
        Pass(move_to_readers, target.device),
        *_demand(by_masks=False),  # The host would wait for each new count.
        *_fusion(mask_scatters=True),
        Pass(resolve_conflicts, target.deterministic, required=True),
        Pass(remove_dead_code),
        Pass(hoist_sizes),
        Pass(choose_layouts, required=True),
        *_planning(target),
    ]


def _demand(by_masks: bool) -> list[Step]:
    return [Pass(remove_dead_code), Pass(compute_demanded_rows, by_masks)]


def _map_fusion() -> list[Step]:
    inlining = [Pass(remove_dead_code), Pass(inline_maps)]
    # What two maps shared has one reader once they are merged.
    return [*inlining, Repeat("fuse_maps", [Pass(merge_maps)], cleanup=inlining)]


def _fusion(mask_scatters: bool) -> list[Step]:
    filters = [Pass(fuse_filters, mask_scatters), Pass(keep_scalars_in_kernels)]
    return [
        *_map_fusion(),
        Repeat("fuse_filters", filters, cleanup=_map_fusion()),
        Pass(move_thresholds),
        Pass(short_circuit_filters),
        Pass(defer_normalisers),
    ]


def _planning(target: Target) -> list[Step]:
    return [
        *([Pass(split_long_rows)] if target.is_gpu else []),
        Pass(guard_hoisted_loads, required=True),
        Pass(shape_reductions, target.reduction_chunk, not target.is_gpu),
        *([Pass(interleave_experts)] if target.is_gpu else []),
        Pass(elide_copies),
        Pass(plan_memory, required=True),
    ]


def passes_in(steps: Sequence[Step]) -> dict[str, Pass]:
    """Each pass by its name, in the order in which they first run."""
    found: dict[str, Pass] = {}
    for step in steps:
        found |= passes_in([*step.passes, *step.cleanup]) if isinstance(step, Repeat) else {step.name: step}
    return found


def _without(names: Collection[str], steps: Sequence[Step]) -> list[Step]:
    kept: list[Step] = []
    for step in steps:
        if isinstance(step, Repeat):
            kept.append(Repeat(step.name, _without(names, step.passes), _without(names, step.cleanup)))
        elif step.name not in names:
            kept.append(step)
    return kept


def _ignore(name: str, program: ir.Program) -> None:
    pass


def fuse_maps(program: ir.Program) -> None:
    """Runs only the first passes, which fuse maps into their readers."""
    for step in _map_fusion():
        step.run(program, _ignore)


def optimise(
    program: ir.Program, target: Target = CPP, after: Observer | None = None, without: Collection[str] = ()
) -> None:
    """Runs the target's passes, less those named. A step inside a `Repeat` is reported as `outer/inner`."""
    for step in _without(without, steps_for(target)):
        step.run(program, after or _ignore)
