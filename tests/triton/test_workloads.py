"""The benchmark's programs give eager's results, read few sizes, and compile for real GPUs."""

import runpy
from pathlib import Path

import pytest
import torch

from latebind.codegen.triton import STATUS_READ

pytest.importorskip("torchvision")
WORKLOADS = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "workloads.py"))["WORKLOADS"]
# For each: the scale that suits the interpreter, and how many times one call reads sizes.
EXPECTED = {
    "masked_depth_loss": (0.01, 0),
    "graph_edge_filter": (0.002, 0),
    "jagged_attention_pool": (0.01, 0),
    "jagged_self_attention": (0.05, 0),
    "spectrum": (0.01, 0),
    "image_token_merge": (1, 1),
    "moe_experts": (0.1, 0),
    "length_regulator": (0.05, 1),
    "detection_postprocess": (0.05, 2),
}


@pytest.mark.parametrize("name", EXPECTED)
def test_workload(target, name):
    scale, reads = EXPECTED[name]
    calls = WORKLOADS[name].calls(scale)[:2]
    target.check(WORKLOADS[name].model(), calls)
    assert target.size_reads == reads * len(calls)
    assert target.status_reads <= len(calls)
    assert sum(reason != STATUS_READ for reason, _ in target.graphs[0].host_reads) == reads
    target.assert_cubins()


def test_the_longest_row_is_used_without_a_read(target):
    def scaled_by_longest(values, offsets):
        rows = torch.nested.nested_tensor_from_jagged(values, offsets).clamp(0.1, 0.5)
        return (rows * rows._max_seqlen).values()

    lengths = ([2] * 10, [1, 0, 7, 2], [40, 5])
    target.check(
        scaled_by_longest, [(torch.randn(sum(n), 2), torch.tensor([0, *n]).cumsum(0)) for n in lengths]
    )
    assert target.size_reads == 0
    target.assert_cubins()


def test_a_call_runs_nothing_in_aten_but_the_libraries(interpreter):
    workload = WORKLOADS["detection_postprocess"]
    compiled, arguments = interpreter.compile(workload.model()), workload.calls(0.01)[0]
    compiled(*arguments)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        compiled(*arguments)
    in_aten = [event for event in profile.events() if event.name.startswith("aten::")]
    called = {event.name[6:] for event in in_aten if event.cpu_parent not in in_aten}
    memory = "empty empty_strided new_empty zeros fill_ set_ copy_ detach resolve_conj resolve_neg to"
    assert called - set(memory.split()) == {"sort"}
