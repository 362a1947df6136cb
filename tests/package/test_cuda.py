"""CUDA packages are built with no GPU. They run in Triton's interpreter and, where there is one, on a GPU."""

import ast
import contextlib
import ctypes
import subprocess
import time
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
import triton.language  # before any test sets TRITON_INTERPRET, so that it can still compile
from torch.export import Dim

import latebind
from latebind._package import container
from latebind._triton import compiler_threads, execute
from latebind.runtime_ext.gpu import packaged
from latebind.runtime_ext.gpu.driver import Driver
from latebind.runtime_ext.gpu.kernel import Kernel
from support import assert_agrees

DRIVER_SETUP = "cuInit cuDeviceGet cuDevicePrimaryCtxRetain cuCtxSetCurrent cuModuleGetFunction"


class Running(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("weight", torch.arange(6.0).view(3, 2))
        self.register_buffer("total", torch.zeros(2))

    def forward(self, x, keep):
        kept = x[keep] @ self.weight
        self.total += kept.sum(0)
        x *= 2
        return kept, self.total


@pytest.fixture(scope="module")
def running(folder):
    example, rows = (torch.ones(5, 3), torch.arange(5) > 1), Dim("rows", max=100)
    program = latebind.export(Running(), example, dynamic_shapes=({0: rows}, {0: rows}))
    return latebind.package(program, folder / "running.lbp", target="cuda")


def check(run, device):
    calls = [(torch.randn(3, n, device=device).t(), torch.rand(n, device=device) < 0.6) for n in (1, 0, 50)]
    assert_agrees(run, Running().to(device), calls, atol=1e-4, rtol=1e-4)
    with pytest.raises(ValueError, match=r"'keep': .* to be 50, to match .* of 'x', but got 1"):
        run(calls[2][0], calls[0][1])
    with pytest.raises(ValueError, match=r"'x': .* at most 100, but got 101"):
        run(torch.ones(101, 3, device=device), calls[0][1])


def test_the_host_program_runs_in_the_interpreter(running, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    check(latebind.load(running), "cpu")


def test_a_failed_call_leaves_the_state_as_it_was(folder, monkeypatch):
    class Tally(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("counts", torch.zeros(3))

        def forward(self, labels):
            return self.counts.index_add_(0, labels, torch.ones(2))

    path = latebind.package(latebind.export(Tally(), (torch.arange(2),)), folder / "tally.lbp", target="cuda")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    run = latebind.load(path)
    with pytest.raises(IndexError):
        run(torch.tensor([2, 3]))
    assert run(torch.tensor([0, 0])).tolist() == [2, 0, 0]


def test_threads_parse_kernels_in_turn(monkeypatch):
    inside, most, parse = [], [], ast.parse

    def slow_parse(source):
        inside.append(None)
        time.sleep(0.01)
        most.append(len(inside))
        inside.pop()
        return parse(source)

    with monkeypatch.context() as patch, compiler_threads() as pool:
        patch.setattr(ast, "parse", slow_parse)
        list(pool.map(lambda _: triton.language.sum.parse(), range(8)))
    assert most == [1] * 8


@pytest.mark.gpu
def test_it_runs_on_a_gpu(running):
    check(latebind.load(running), "cuda")


def test_it_is_refused_without_a_gpu_and_from_c(running, example, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(latebind.PackageError, match="finds no GPU"):
        latebind.load(running)
    assert "needs latebind.load" in subprocess.run([example, running], capture_output=True, text=True).stderr


def test_each_gpu_gets_code_that_it_can_run(running):
    file = container.read(running)
    for capability, level in {
        (8, 0): "sm_80",
        (8, 9): "sm_80",
        (9, 0): "sm_90",
        (12, 0): "compute_80",
    }.items():
        code = packaged.best_code(file.manifest["code"], capability)
        images = [bytes(file.blob(each["data"])) for variants in code["kernels"] for each in variants]
        assert code["level"] == level
        assert images
        assert all(b".target sm_80" in each if code["is_ptx"] else each[:4] == b"\x7fELF" for each in images)
    with pytest.raises(RuntimeError, match=r"capability 7\.5"):
        packaged.best_code(file.manifest["code"], (7, 5))


def test_loading_gives_every_kernel_its_cubins(running, monkeypatch):
    file, images = container.read(running), []
    library = Mock(**{f"{name}.return_value": 0 for name in DRIVER_SETUP.split()})
    library.cuModuleLoadData = lambda module, image: images.append(image)
    monkeypatch.setattr(packaged, "Driver", lambda index: Driver(index, library))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(Kernel, "compile", None)
    module = SimpleNamespace(**execute(str(file.blob(file.manifest["host"]["modules"]["program"]), "utf-8")))
    program = packaged.PackagedProgram(module, file.manifest, file.blob, torch.device("cuda", 0), None)
    assert program.level == "sm_90"
    for kernel in module.KERNELS:
        assert kernel.launcher(0, wide=True) is kernel.launcher(0, aligned=False)
        assert any(kernel.function.__name__.encode() in bytes(image) for image in images)


def test_a_launch_passes_the_driver_every_parameter():
    launches = []

    class Library:
        def __getattr__(self, name):
            return lambda *arguments: 0

        def cuLaunchKernel(self, function, *arguments):
            *shape, stream, places, _ = arguments
            launches.append((shape, stream.value, [ctypes.c_int64.from_address(at).value for at in places]))
            return 0

    kernel = {"name": "k", "threads": 128, "shared_bytes": 16, "parameter_count": 4}
    Driver(0, Library()).launcher(b"", kernel)(1 << 40, (3, 2, 1), (1 << 45, -7))
    assert launches == [([3, 2, 1, 128, 1, 1, 16], 1 << 40, [1 << 45, -7, 0, 0])]
