"""The benchmarks run, and the manual shows what they measured."""

import importlib
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.fixture
def benchmarks(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module


def test_one_command_measures_a_sweep(benchmarks, tmp_path):
    chosen = shlex.split("inference size --only image_token_merge --routes compile --peers eager --rounds 1")
    command = [sys.executable, ROOT / "benchmarks" / "run.py", *chosen, "--results", tmp_path / "rows.jsonl"]
    printed = subprocess.check_output(command, text=True)
    rows = benchmarks("results").read(tmp_path / "rows.jsonl")
    assert [row.label for row in rows] == ["", "0.1x", "1x", "10x"]
    assert all(row.speedup and row.peak_bytes.keys() == {"compile", "eager"} for row in rows)
    assert rows[1].input_bytes < rows[2].input_bytes < rows[3].input_bytes
    assert "| Workload | Route | 0.1x | 1x | 10x |" in printed
    assert {path.name for path in tmp_path.glob("*.svg")} == {"compile.svg", "size.svg"}


def test_one_command_shows_what_passes_gain():
    chosen = "--only scaled_by_count two_selections --passes keep_scalars_in_kernels hoist_sizes plan_memory"
    command = [sys.executable, ROOT / "benchmarks" / "passes.py", *shlex.split(chosen), "--rounds", "1"]
    printed = subprocess.check_output(command, text=True)
    assert "| `keep_scalars_in_kernels` | 1 |" in printed
    assert "| `hoist_sizes` | GPU only |  |  | +2 | +1 |" in printed
    assert "| `plan_memory` | needed for correctness |" in printed


def test_launches_that_experts_share_count_once():
    chosen = "--only moe_experts length_regulator --passes interleave_experts"
    command = [sys.executable, ROOT / "benchmarks" / "passes.py", *shlex.split(chosen)]
    assert "| `interleave_experts` | GPU only |  |  | +" in subprocess.check_output(command, text=True)


def test_peak_memory_is_seen_at_every_point_of_one_process():
    script = """
import timing

worker = timing.Worker(lambda megabytes: timing.Work(lambda: b"x" * (megabytes << 20)))
for megabytes in (8, 8, 4):
    worker.load(megabytes), worker.seconds()
    print(round(worker.peak_bytes() / 2**20))
worker.stop()
"""
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT / "benchmarks")
    assert [int(line) for line in printed.split()] == pytest.approx([8, 8, 4], abs=1)


def test_the_manual_takes_the_latest_figures_and_keeps_the_rest(benchmarks, tmp_path):
    results, path = benchmarks("results"), tmp_path / "rows.jsonl"
    shutil.copy(ROOT / "README.md", tmp_path)
    shutil.copytree(ROOT / "docs", tmp_path / "docs")
    for workload, ours in (("a", 1e-3), ("a", 4e-3), ("b", 1e-3)):
        seconds = {"compile": ours, "eager": 20e-3, "inductor_breaks": 8e-3, "rewritten": 6e-3}
        row = results.Row("inference", "compile", workload, seconds=seconds, failures={"inductor": "why"})
        results.append(path, row)
    benchmarks("report").publish(path, tmp_path)

    page = (tmp_path / "docs" / "benchmarks.md").read_text()
    assert "| `a` | 4.00 | 20.0 | fails | 8.00 | 6.00 | 1.50 |" in page
    assert (
        "| Eager, Inductor | 2 | 4.0x (2.0 to 8.0) | 3.0x (1.5 to 6.0) |"
        in (tmp_path / "README.md").read_text()
    )
    assert "(charts/compile.svg)" in page
    assert page.endswith((ROOT / "docs" / "benchmarks.md").read_text().partition("## Packages")[2])
