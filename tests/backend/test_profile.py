"""Time by kernel, from `latebind.profile` and from `torch.profiler`."""

import pytest
import torch

import latebind


class Repeats(torch.nn.Module):
    def forward(self, x):
        return x.sin().cumsum(0)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = torch.nn.ModuleList([torch.nn.Sequential(torch.nn.Linear(64, 64)), Repeats()])

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


SCAN_LINE = f"test_profile.py:{Repeats.forward.__code__.co_firstlineno + 1}"


@pytest.fixture(params=["compile", "package", pytest.param("mobile", marks=pytest.mark.slow)])
def run(request, tmp_path):
    model = Model().requires_grad_(False)
    if request.param == "compile":
        return torch.compile(model, backend="latebind")
    program = latebind.export(model, (torch.randn(512, 64),))
    if request.param == "package":
        return latebind.load(latebind.package(program, tmp_path / "model.lbp"))
    return latebind.load(latebind.to_executorch(program, tmp_path / "model.pte"))


def test_each_kernel_has_its_time_line_and_module(run):
    x = torch.randn(512, 64)
    report = latebind.profile(run, x)
    by_module = {kernel.module: kernel for kernel in report.kernels}
    assert {name: (each.name[:4], each.runs) for name, each in by_module.items()} == {
        "blocks.0.0": ("matm", 1),
        "blocks.1": ("scan", 1),
    }
    assert by_module["blocks.1"].location == SCAN_LINE
    assert 0 < sum(kernel.seconds for kernel in report.kernels) < report.seconds
    assert f"{SCAN_LINE}  blocks.1" in str(report)

    with torch.profiler.profile() as trace:
        run(x)
    run(x)
    names = [event.name for event in trace.events() if event.name.startswith("latebind::")]
    assert sorted(names) == sorted(f"latebind::{k.name} {k.location} {k.module}" for k in report.kernels)


def test_a_failed_call_ends_its_last_kernel():
    run = torch.compile(lambda x, rows: x[rows], backend="latebind")
    x = torch.randn(4)
    with torch.profiler.profile() as trace, pytest.raises(IndexError):
        run(x, torch.tensor([1, 9]))
    assert sum(event.name.startswith("latebind::") for event in trace.events()) == 1
    assert [kernel.runs for kernel in latebind.profile(run, x, torch.tensor([1, 2])).kernels] == [1]


def test_a_model_that_was_not_compiled_says_so():
    assert "none of latebind's kernels" in str(latebind.profile(torch.sin, torch.ones(3)))


@pytest.mark.parametrize("exported", [False, True])
def test_explain_cites_modules(exported):
    model, args = Model().requires_grad_(False), (torch.randn(512, 64),)
    report = latebind.explain(latebind.export(model, args)) if exported else latebind.explain(model, *args)
    assert [kernel.module for kernel in report.kernels] == ["blocks.0.0", "blocks.1"]
    assert f"blocks.1 ({SCAN_LINE})" in str(report)
