"""The `latebind` command, on a program from plain `torch.export`."""

import importlib.metadata
import json
import platform
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.export import Dim
from torch.testing import assert_close

import latebind
from latebind._cli import main


class Head(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(8, 5)

    def forward(self, x, keep):
        return self.linear(x[keep]).relu()


@pytest.fixture(scope="module")
def head(folder):
    model, rows = Head(), Dim("rows", max=64)
    example = torch.randn(6, 8), torch.rand(6) > 0.5
    program = torch.export.export(model, example, dynamic_shapes=({0: rows}, {0: rows}))
    torch.export.save(program, folder / "head.pt2")
    assert main(["compile", str(folder / "head.pt2"), "-o", str(folder / "head.lbp")]) == 0
    return model, str(folder / "head.lbp")


def test_the_command_is_installed():
    (script,) = importlib.metadata.entry_points(group="console_scripts", name="latebind")
    assert script.load() is main


@pytest.mark.parametrize("level", ["x86-64", "x86-64-v3", ""])
def test_each_level_gives_eagers_results(head, level, monkeypatch):
    monkeypatch.setenv("LATEBIND_CPU_LEVEL", level)
    model, run = head[0], latebind.load(head[1])
    for rows in (0, 1, 64):
        x, keep = torch.randn(rows, 8), torch.arange(rows) % 3 == 0
        assert_close(run(x, keep), model(x, keep))


@pytest.mark.parametrize("processor", [None, "qemu64"] if platform.machine() == "x86_64" else [None])
def test_a_c_program_runs_a_linear_layer(head, build_c, processor, request):
    emulation = [request.getfixturevalue("emulator"), "-cpu", processor] if processor else []
    command = [*emulation, build_c(Path(__file__).with_name("run_head.c")), head[1]]
    printed = subprocess.check_output(command, text=True, env={})
    assert_close(
        torch.tensor([[*map(float, printed.split())]]), head[0](torch.ones(1, 8), torch.tensor([True]))
    )


def test_inspect(head, capsys):
    capsys.readouterr()
    assert main(["inspect", head[1]]) == 0
    printed = capsys.readouterr().out
    for expected in ("x: float32[n0, 8]", "keep: bool[n0]", "n0 <= 64", "output: float32[?, 5]", "180 bytes"):
        assert expected in printed
    assert main(["inspect", "--json", head[1]]) == 0
    assert json.loads(capsys.readouterr().out)["target"] == "cpu"


@pytest.mark.parametrize(
    "files", [["x.npy", "keep.npy"], ["both.npz"], ["keep.npz", "x.npy"], ["ordered.npz"]]
)
def test_run(head, files, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x, keep = torch.randn(5, 8), torch.tensor([True, False, True, True, False])
    np.save("x.npy", np.asfortranarray(x.numpy()))
    np.save("keep.npy", keep.numpy())
    np.savez("keep.npz", keep=keep.numpy())
    np.savez("both.npz", keep=keep.numpy(), x=x.numpy())
    np.savez("ordered.npz", x.numpy(), keep.numpy())
    assert main(["run", head[1], *files, "-o", "out.npz"]) == 0
    assert_close(torch.from_numpy(np.load("out.npz")["output"]), head[0](x, keep))


def test_a_mistake_gets_one_line(head, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", np.ones((2, 8)))
    np.save("objects.npy", np.array([{}]))
    mistakes = {
        ("run", head[1], "x.npy"): "expected 2 inputs (x, keep), but got 1",
        ("run", head[1], "x.npy", "x.npy"): "argument 'x': expected dtype float32, but got float64",
        ("run", head[1], "objects.npy"): "objects.npy is not an .npy or .npz file of numbers",
        ("inspect", "x.npy"): "cannot load x.npy: it is not a latebind package",
        ("compile", "x.npy"): "x.npy is not a program saved by torch.export.save",
    }
    for arguments, message in mistakes.items():
        assert main(arguments) == 1
        assert capsys.readouterr().err == f"latebind: {message}\n"
