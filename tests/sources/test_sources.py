"""`latebind.to_sources`: the folder builds with other toolchains, and gives eager's results."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from sources import scripted

import latebind
from latebind._cli import main

pytest.importorskip("torchvision")


@pytest.fixture(scope="module", params=["detector", "decoder"])
def model(request, tmp_path_factory):
    return getattr(scripted, request.param)(tmp_path_factory.mktemp("sources") / "a folder")


def needs(*programs):
    return pytest.mark.skipif(not all(map(shutil.which, programs)), reason=f"needs {', '.join(programs)}")


@pytest.mark.slow
@needs("cmake", "g++", "javac")
def test_cmake_builds_it_with_gcc_for_c_and_for_java(model, tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.19)
        project(app C CXX)
        add_subdirectory("{model.folder}" model)
        add_executable(app "{scripted.HERE}/run_script.c")
        target_link_libraries(app PRIVATE latebind_model)
    """)
    build, java_home = tmp_path / "build", Path(shutil.which("javac")).resolve().parents[1]
    settings = ["-DLATEBIND_JNI=ON", f"-DJAVA_HOME={java_home}", "-DCMAKE_CXX_COMPILER=g++"]
    subprocess.run(["cmake", "-S", tmp_path, "-B", build, *settings], check=True)
    subprocess.run(["cmake", "--build", build, "-j2"], check=True)
    model.check(build / "app")
    undefined = subprocess.check_output(["nm", "-u", build / "app"], text=True)
    assert not [name for name in ("dlopen", "dlsym", "memfd_create") if name in undefined]

    binding = list((model.folder / "java" / "latebind").iterdir())
    subprocess.run(
        ["javac", "--release", "8", "-Xlint:all,-options", "-Werror", "-d", build, *binding], check=True
    )
    subprocess.run(["javac", "-cp", build, "-d", build, scripted.HERE / "RunScript.java"], check=True)
    model.check("java", "-Xcheck:jni", "-cp", build, f"-Djava.library.path={build}/model", "RunScript")


@pytest.mark.slow
@needs("clang++")
def test_clang_builds_it_by_hand(model, tmp_path):
    app = model.link(["clang++"], model.objects(["clang++"], "clang", "-Wall", "-Werror"), "app", "-pthread")
    model.check(app)
    latebind.to_sources(latebind.export(torch.nn.ReLU(), (torch.ones(2),)), tmp_path)
    refusal = subprocess.run([app, tmp_path / "model.weights", "-"], capture_output=True, text=True)
    assert "it is not the model.weights that was written with this library's sources" in refusal.stdout


@pytest.mark.slow
@needs("qemu-aarch64")
@pytest.mark.skipif(not importlib.util.find_spec("ziglang"), reason="needs ziglang")
def test_it_runs_as_static_aarch64_with_musl(model):
    zig = [sys.executable, "-m", "ziglang", "c++", "-target", "aarch64-linux-musl", "-w"]
    model.check(
        "qemu-aarch64", "-cpu", "cortex-a76", model.link(zig, model.objects(zig, "musl"), "arm", "-static")
    )


@pytest.mark.slow
def test_int8_layers_link_xnnpack(tmp_path):
    from latebind.runtime_ext.libraries import xnnpack_path

    class Narrow(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("weight", torch.randint(-9, 9, (32, 16), dtype=torch.int8))

        def forward(self, x):
            return torch._int_mm(x.to(torch.int8), self.weight).float()

    model, x = Narrow(), torch.randint(-9, 9, (20, 32)).float()
    built = scripted.scripted(tmp_path, model, latebind.export(model, (x,)), [(0, "forward", x)])
    assert "src/xnnpack.cpp" in (tmp_path / "sources.txt").read_text()
    linking = xnnpack_path(), f"-Wl,-rpath,{xnnpack_path().parent}", "-pthread"
    built.check(built.link(["g++"], built.objects(["g++"], "gcc", "-O0"), "app", *linking))


def test_the_folder_has_only_what_the_model_needs_and_no_path(model):
    sources = (model.folder / "sources.txt").read_text().split()
    assert ("src/nms.cpp" in sources) != ("src/matmul.cpp" in sources)
    assert not [name for name in sources if "xnnpack" in name or "fft" in name]
    assert all(f'"{name}"' in (model.folder / "Package.swift").read_text() for name in sources)
    assert os.listdir(model.folder / "include" / "latebind") == ["package.h"]
    written = [x for x in model.folder.rglob("*") if x.suffix in (".cpp", ".h", ".txt", ".swift", ".weights")]
    paths = [os.fsencode(each) for each in (scripted.HERE.parents[1], sys.prefix, model.folder)]
    assert not [x for x in written if any(path in x.read_bytes() for path in paths)]


@pytest.mark.parametrize("system", ["darwin", "win32"])
def test_converting_needs_no_compiler_and_no_linux(tmp_path, monkeypatch, system):
    program = latebind.export(torch.nn.Linear(3, 2), (torch.ones(4, 3),))
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(sys, "platform", system)
    assert (latebind.to_sources(program, tmp_path / "folder") / "src" / "program_0.cpp").is_file()
    with pytest.warns(UserWarning, match="libmodel.so is left out"):
        latebind.to_executorch(program, tmp_path / "model.pte")
    assert sorted(os.listdir(tmp_path)) == ["folder", "model-sources", "model.pte"]
    monkeypatch.undo()
    with pytest.raises(latebind.PackageError, match=r"libmodel\.so, is missing"):
        latebind.load(tmp_path / "model.pte")


def test_the_command_line_and_mistakes(tmp_path, capsys):
    program, saved = latebind.export(torch.nn.ReLU(), (torch.ones(2),)), tmp_path / "relu.pt2"
    torch.export.save(program, saved)
    weights = tmp_path / "relu-sources" / "model.weights"
    assert main(["compile", str(saved), "--sources"]) == main(["inspect", str(weights)]) == 0
    assert main(["compile", str(saved), "--sources", "--target", "cuda"]) == 1
    assert "--sources takes no" in capsys.readouterr().err
    with pytest.raises(latebind.PackageError, match="it holds only weights"):
        latebind.load(weights)
    with pytest.raises(NotADirectoryError):
        latebind.to_sources(program, saved)
    with pytest.raises(latebind.CompileError, match="bessel_j0"):
        latebind.to_sources(
            latebind.export(lambda x: torch.special.bessel_j0(x), (torch.ones(2),)), tmp_path / "no"
        )
    assert sorted(os.listdir(tmp_path)) == ["relu-sources", "relu.pt2"]
