"""The `latebind` command, on a program from plain `torch.export`."""

import importlib.metadata
import io
import json
import logging
import os
import platform
import random
import shutil
import subprocess
import zipfile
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


@pytest.fixture(scope="module")
def clashing(folder):
    """Three of its results are named "output.a.b", or would be if they were told apart carelessly."""

    def model(a, b, c):
        return {"a.b": a, "a": {"b": b * 10}, "a.b#2": c * 100, "a.b.npy": a - 1}

    example = tuple(torch.zeros(1) for _ in range(3))
    return str(latebind.package(latebind.export(model, example), folder / "clashing.lbp"))


@pytest.mark.parametrize(
    "archives",
    [
        [{"arr_2": 3, "arr_0": 1, "arr_1": 2}],
        [{"arr_1": 3, "arr_0": 1, "b": 2}],
        [{"arr_2": 3, "arr_1": 2}, {"arr_0": 1}],
        [{"arr_0": 1}, {"arr_1": 3, "arr_0": 2}],
    ],
)
def test_numbered_arrays_go_by_number_and_every_output_is_saved(clashing, archives, tmp_path):
    paths = [str(tmp_path / f"{n}.npz") for n in range(len(archives))]
    for path, archive in zip(paths, archives, strict=True):
        np.savez(path, **{name: np.full(1, value, "f4") for name, value in archive.items()})
    assert main(["run", clashing, *paths, "-o", str(tmp_path / "out.npz")]) == 0
    saved = {name: array.item() for name, array in np.load(tmp_path / "out.npz").items()}
    assert saved == {"output.a.b": 1, "output.a.b#3": 20, "output.a.b#2": 300, "output.a.b.npy#2": 0}


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_a_bad_array_file_is_named(clashing, tmp_path, capsys):
    def archive(*members):
        with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as writer:
            for member in members:
                writer.writestr(*member)
        return file.getvalue()

    np.save(file := io.BytesIO(), np.ones(1, "f4"))
    good = file.getvalue()
    bad = [b"", good[:20], good[:-1], good.replace(b"(1,)", b"(1, "), archive(("a", b"text"))]
    bad += [good.replace(b"(1,), }" + b" " * 17, b"(%d,), }" % 10**17)]
    bad += [archive(("a.npy", good), ("a.npy", good)), archive(("arr_3.npy", good))]
    bad += [archive(("a.npy", good))[:35] + b"\7" + archive(("a.npy", good))[36:]]
    for contents in bad:
        (tmp_path / "bad").write_bytes(contents)
        assert main(["run", clashing, str(tmp_path / "bad")]) == 1
        assert capsys.readouterr().err.startswith(f"latebind: {tmp_path / 'bad'} ")


def test_a_damaged_program_gets_one_line(head, folder, tmp_path, capsys, monkeypatch):
    logged = []
    monkeypatch.setattr(logging.Logger, "callHandlers", lambda logger, record: logged.append(record))
    path, choose = tmp_path / "bad.pt2", random.Random(0)
    with zipfile.ZipFile(folder / "head.pt2") as whole:
        members = {name: whole.read(name) for name in whole.namelist()}
    needed = [name for name in members if name.endswith(("model.json", "weights_config.json", "weight_0"))]
    for changes in ({name: text} for name in needed for text in (None, b"{}"[: choose.randint(1, 2)])):
        with zipfile.ZipFile(path, "w") as archive:
            for name, contents in (members | changes).items():
                if contents is not None:
                    archive.writestr(name, contents)
        assert main(["compile", str(path)]) == 1
        assert capsys.readouterr().err.count("\n") == 1
    weight = next(contents for name, contents in members.items() if name.endswith("weight_0"))
    path.write_bytes((folder / "head.pt2").read_bytes().replace(weight, weight[::-1]))
    assert main(["compile", str(path)]) == 1
    assert "checksum" in capsys.readouterr().err
    assert not any(record.exc_info for record in logged)


def test_no_input_is_overwritten_and_a_bad_output_is_named(head, folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in ("program.pt2", "program.lbp", "libprogram.so"):
        shutil.copy(folder / "head.pt2", name)
    shutil.copy(head[1], "head.lbp")
    np.savez("in.npz", x=np.ones((2, 8), "f4"), keep=np.ones(2, bool))
    os.symlink("in.npz", "soft.npz")
    os.link("in.npz", "hard.npz")
    os.symlink("loop", "loop")
    before, run = (
        {path: path.read_bytes() for path in Path().glob("*.*")},
        ["run", "head.lbp", "in.npz", "-o"],
    )
    for command in (
        ["compile", "program.lbp"],
        ["compile", "program.pt2", "-o", f"../{tmp_path.name}/program.pt2"],
        ["compile", "libprogram.so", "-o", "program.pte"],
        *([*run, output] for output in ("in.npz", "soft.npz", "hard.npz", "head.lbp")),
    ):
        assert main(command) == 1
        assert "would overwrite the input" in capsys.readouterr().err
    for output in (str(tmp_path), "loop", "missing/out.npz", "in.npz/out.npz", os.devnull):
        for command in (run, ["compile", "program.pt2", "-o"]):
            assert main([*command, output]) == 1
            assert output.partition("/out")[0] in capsys.readouterr().err
    assert before == {path: path.read_bytes() for path in Path().glob("*.*")}
