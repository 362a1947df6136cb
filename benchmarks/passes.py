"""Turns each pass off in turn, and prints a table of what each gains.

    python benchmarks/passes.py [--only PROGRAM ...] [--passes PASS ...]

Each program is traced once. A pass is timed only where the C++ differs without it. For a GPU it counts
launches and the host's reads of sizes, which needs no GPU.
"""

from __future__ import annotations

import argparse
import os
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.ao.quantization.fx._decomposed
from applications import APPLICATIONS
from rivals import Job
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from workloads import WORKLOADS, Calls, Workload

import latebind
from latebind import _cpu, _triton
from latebind._export.flatten import UserInput, flatten_program
from latebind._pipeline import first_gpu, plan
from latebind.codegen import cpp, triton
from latebind.codegen.loops import host
from latebind.codegen.loops.statements import Block
from latebind.lowering.passes import passes_in, steps_for
from latebind.lowering.targets import CPP
from latebind.lowering.tensor_ir.values import CPU

ROUNDS, ROUND_SECONDS = 7, 0.05
CPU_PASSES = passes_in(steps_for(CPP))
GPU_PASSES = passes_in(steps_for(_triton.target_for(CPU)))
PASSES = CPU_PASSES | GPU_PASSES


class Int8Linear(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Buffer(torch.randint(-128, 128, (512, 512), dtype=torch.int8))

    def forward(self, x: Tensor) -> Tensor:
        ops, limits = torch.ops.quantized_decomposed, (-128, 127, torch.int8)
        x = ops.dequantize_per_tensor(ops.quantize_per_tensor(x, 0.03, 0, *limits), 0.03, 0, *limits)
        return x @ ops.dequantize_per_tensor(self.weight, 0.001, 0, *limits).T


class Int8Weights(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Buffer(torch.randint(-128, 128, (2048, 2048), dtype=torch.int8))

    def forward(self, x: Tensor) -> Tensor:
        return x @ self.weight.T.float()


def _embedder(padded: bool) -> Workload:
    model = APPLICATIONS["sentence_embeddings"]

    def calls() -> Calls:
        return [(ids, mask if padded else torch.ones_like(mask)) for ids, mask in model.calls()]

    return Workload(model.make_model, calls, has_mask=False)


class Bfloat16Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.block = WORKLOADS["token_pruning"].model().block.bfloat16()

    def forward(self, x: Tensor) -> Tensor:
        return self.block(x.bfloat16()).float().mean()


def unused_indices(x: Tensor) -> Tensor:
    return x.exp().cummax(0).values


def two_results(x: Tensor) -> tuple[Tensor, Tensor]:
    shared = x.sin()
    return shared + 1, shared * 2


def positive_sum(x: Tensor) -> Tensor:
    return x[x > 0].sum()


def scaled_by_count(x: Tensor) -> Tensor:
    return x * (x > 0).sum().item()


def rare_and_costly(x: Tensor) -> Tensor:
    return ((x.sin() > x.cos()) & (x > 3)).nonzero()


def pairwise_distances(points: Tensor) -> Tensor:
    return (points[:, None] - points).abs().sum(-1)


def two_selections(x: Tensor) -> tuple[Tensor, Tensor]:
    return x[x > 0].sort().values, x[x < 0].sort().values


def running_totals(x: Tensor) -> Tensor:
    totals = [x.new_zeros(x.shape[1])]
    for row in x:
        totals.append(totals[-1] + row)
    return torch.stack(totals)


def scaled_from_cpu() -> GraphModule:
    with FakeTensorMode(shape_env=ShapeEnv()):
        arguments = torch.empty(1000, device="cuda:0"), torch.ones(())
        return make_fx(lambda x, scale: torch.ops.aten.mul.Tensor(x, scale * 2))(*arguments)


def _small(model: Callable[[], Any], rows: int, *shape: int) -> Workload:
    return Workload(model, lambda: [(torch.randn(n, *shape),) for n in (rows, rows // 2)], has_mask=False)


# For a pass that the workloads give little to do: a program of the kind that it exists for.
EXAMPLES: dict[str, tuple[str, Workload]] = {
    "int8_linear": ("use_int8_kernels", _small(Int8Linear, 64, 512)),
    "padded_sentences": ("compute_demanded_rows", _embedder(padded=True)),
    "unpadded_sentences": ("compute_demanded_rows", _embedder(padded=False)),  # shows what the pass costs
    "int8_weights": ("widen_in_registers", _small(Int8Weights, 2, 2048)),
    "bfloat16_block": ("multiply_in_bfloat16", _small(Bfloat16Block, 500, 192)),
    "unused_indices": ("remove_dead_code", _small(lambda: unused_indices, 2000, 512)),
    "two_results": ("merge_maps", _small(lambda: two_results, 1_000_000)),
    "positive_sum": ("fuse_filters", _small(lambda: positive_sum, 500_000)),
    "scaled_by_count": ("keep_scalars_in_kernels", _small(lambda: scaled_by_count, 100_000)),
    "rare_and_costly": ("short_circuit_filters", _small(lambda: rare_and_costly, 500_000)),
    "pairwise_distances": ("pack_operands", _small(lambda: pairwise_distances, 1000, 4)),
    "running_totals": ("grow_in_place", _small(lambda: running_totals, 1000, 64)),
    "running_totals_read": ("read_grown_buffers", _small(lambda: running_totals, 1000, 64)),
    "two_selections": ("hoist_sizes", _small(lambda: two_selections, 1000)),
}
# These have tensors on a GPU, so they are only counted.
GPU_EXAMPLES = {"scaled_from_cpu": ("move_to_readers", scaled_from_cpu)}


@dataclass
class Gains:
    """By program, for those that change without the pass."""

    # The time without the pass, over the time with it.
    slowdowns: dict[str, float] = field(default_factory=dict)
    # How many more there are without it.
    launches: dict[str, int] = field(default_factory=dict)
    host_reads: dict[str, int] = field(default_factory=dict)


@dataclass
class Traced:
    graph: GraphModule
    constant_inputs: Sequence[int] = ()
    calls: Sequence[list[Any]] = ()  # the graph's arguments, weights included


def trace(workload: Workload) -> Traced:
    torch.manual_seed(0)
    calls = workload.calls()
    flat = flatten_program(Job(workload.model(), calls, Path()).export(latebind.export, check=False))

    def arguments(call: Sequence[Tensor]) -> list[Any]:
        given = iter(call)
        return [next(given) if isinstance(each, UserInput) else each.tensor for each in flat.inputs]

    return Traced(flat.graph, flat.constant_inputs, [arguments(call) for call in calls])


def slowdowns(traced: Traced, names: Sequence[str], rounds: int) -> dict[str, float]:
    programs = {"": plan(traced.graph, traced.constant_inputs)}
    programs |= {name: plan(traced.graph, traced.constant_inputs, without=[name]) for name in names}
    codes = {name: cpp.print_program(program) for name, program in programs.items()}
    changed = [name for name in names if codes[name].source != codes[""].source]
    if not changed:
        return {}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        loading = {
            name: pool.submit(_cpu.load, codes[name], programs[name].constants) for name in ("", *changed)
        }
    runs = {name: future.result() for name, future in loading.items()}
    for arguments in traced.calls:  # This also packs the weights.
        expected = runs[""](arguments)
        for name in changed:
            torch.testing.assert_close(runs[name](arguments), expected, rtol=1e-3, atol=1e-3)
    ratios = defaultdict(list)
    for _ in range(rounds):
        for name in changed:
            ratios[name].append(_seconds(runs[name], traced.calls) / _seconds(runs[""], traced.calls))
    return {name: statistics.median(ratios[name]) for name in changed}


def _seconds(run: Callable[[list[Any]], object], calls: Sequence[list[Any]]) -> float:
    count, elapsed, start = 0, 0.0, time.perf_counter()
    while elapsed < ROUND_SECONDS:
        for arguments in calls:
            run(arguments)
        count, elapsed = count + 1, time.perf_counter() - start
    return elapsed / count


def gpu_counts(traced: Traced, without: Sequence[str]) -> tuple[int, int]:
    """The launches and the host's reads."""
    device = first_gpu(traced.graph) or CPU
    program = plan(traced.graph, traced.constant_inputs, _triton.target_for(device), without=without)
    code = triton.print_program(program, device)
    return len(_launches(code.module.body, code.functions)), len(code.host_reads)


def _launches(block: Block, functions: Mapping[host.Launch, str]) -> list[object]:
    """What each one runs. A routine counts as one, and a region's body counts once."""
    found: list[object] = []
    for statement in block:
        if isinstance(statement, host.Launch):
            found.append(functions[statement])
        elif isinstance(statement, host.ListMarked | host.MultiplyRows | host.CallRoutine):
            found.append(type(statement))
        for name in statement.blocks:
            inner = _launches(getattr(statement, name) or [], functions)
            found += set(inner) if isinstance(statement, host.SideBySide) else inner
    return found


def measure(program: str, traced: Traced, names: Sequence[str], rounds: int, gains: dict[str, Gains]) -> None:
    if traced.calls:
        for name, ratio in slowdowns(traced, [n for n in names if n in CPU_PASSES], rounds).items():
            gains[name].slowdowns[program] = ratio
    launches, reads = gpu_counts(traced, ())
    for name in (name for name in names if name in GPU_PASSES):
        launches_without, reads_without = gpu_counts(traced, [name])
        if launches_without != launches:
            gains[name].launches[program] = launches_without - launches
        if reads_without != reads:
            gains[name].host_reads[program] = reads_without - reads


def table(gains: dict[str, Gains]) -> str:
    lines = [
        "| Pass | Programs changed | Mean time without it | Largest | GPU launches | GPU host reads |",
        "|---|---|---|---|---|---|",
    ]
    for name, gain in gains.items():
        lines.append("| " + " | ".join([f"`{name}`", *_cells(name, gain)]) + " |")
    return "\n".join(lines)


def _cells(name: str, gain: Gains) -> list[str]:
    if PASSES[name].required:
        return ["needed for correctness", "", "", "", ""]
    if name not in CPU_PASSES:
        times = ["GPU only", "", ""]
    elif not gain.slowdowns:
        times = ["0", "", ""]
    else:
        program, largest = max(gain.slowdowns.items(), key=lambda item: item[1])
        mean = statistics.geometric_mean(gain.slowdowns.values())
        times = [str(len(gain.slowdowns)), f"{mean:.2f}x", f"{largest:.2f}x `{program}`"]
    if name not in GPU_PASSES:
        return [*times, "CPU only", ""]
    return [*times, *(f"{sum(more.values()):+}" if more else "" for more in (gain.launches, gain.host_reads))]


def main() -> None:
    programs = [*WORKLOADS, *EXAMPLES, *GPU_EXAMPLES]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=programs, default=programs, metavar="PROGRAM")
    parser.add_argument("--passes", nargs="+", choices=PASSES, default=list(PASSES), metavar="PASS")
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    given = parser.parse_args()
    gains = {name: Gains() for name in given.passes}
    optional = [name for name in given.passes if not PASSES[name].required]
    for program in given.only:
        print(program, file=sys.stderr)
        if program in WORKLOADS:
            measure(program, trace(WORKLOADS[program]), optional, given.rounds, gains)
        elif program in EXAMPLES and EXAMPLES[program][0] in optional:
            name, workload = EXAMPLES[program]
            measure(program, trace(workload), [name], given.rounds, gains)
        elif program in GPU_EXAMPLES and GPU_EXAMPLES[program][0] in optional:
            name, make_graph = GPU_EXAMPLES[program]
            measure(program, Traced(make_graph()), [name], given.rounds, gains)
    print(table(gains))


if __name__ == "__main__":
    with torch.no_grad():
        main()
