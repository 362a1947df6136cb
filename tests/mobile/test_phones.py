"""What a phone asks of the delegate and the kernels, as far as it can be tried without one."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from int8.layers import Layer, ops
from torch import nn

import latebind
from latebind._cli import main
from latebind._package import machines
from latebind.codegen import cache


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    program = latebind.export(lambda x, index: (x[index], x > 0), (torch.ones(3), torch.tensor([1])))
    with pytest.warns(UserWarning, match=r"cannot hand these outputs to Kotlin: output\.1 \(bool\)"):
        return latebind.to_executorch(program, tmp_path_factory.mktemp("phone") / "model.pte")


def test_an_application_can_ask_for_the_last_error(converted, tmp_path, native):
    (tmp_path / "main.cpp").write_text("""
        #include <executorch/extension/module/module.h>
        #include <executorch/extension/tensor/tensor.h>
        #include <latebind/delegate.h>
        #include <cstdio>
        using namespace executorch::extension;

        int main(int, char** argv) {
          Module model(argv[1]);
          float x[3] = {};
          for (int64_t index : {7, 1}) {
            const bool ok = model.forward({from_blob(x, {3}), from_blob(&index, {1}, executorch::aten::ScalarType::Long)}).ok();
            printf("%d [%.24s]\\n", ok, latebind_last_error());
          }
        }
    """)  # noqa: E501
    headers = f"-I{converted.parent}/model-sources/public"
    app = native.build(tmp_path / "app", headers, tmp_path / "main.cpp", converted.with_name("libmodel.so"))
    assert native.run(app, converted).stdout == "0 [index 7 is out of bounds]\n1 []\n"


def test_the_delegate_compiles_without_the_header_that_the_swift_frameworks_lack(converted, tmp_path):
    headers, sources = tmp_path / "include", converted.with_name("model-sources")
    lacking = shutil.ignore_patterns("thread_parallel_interface.h")
    shutil.copytree(
        machines.installed_executorch() / "include", headers, ignore=lacking, copy_function=os.symlink
    )
    folders = [headers, headers / "executorch/runtime/core/portable_type/c10", "public", "include", "src"]
    flags = [
        "-std=c++17",
        "-fsyntax-only",
        "-DC10_USING_CUSTOM_GENERATED_MACROS",
        *(f"-I{x}" for x in folders),
    ]
    subprocess.run(["c++", *flags, "src/executorch/backend.cpp"], cwd=sources, check=True)
    assert '"src/executorch/backend.cpp"' in (sources / "Package.swift").read_text()


def test_no_file_holds_a_path_of_this_machine(converted):
    paths = sys.prefix, Path(__file__).parents[2], Path(latebind.__file__).parent, cache.folder()
    for file in filter(Path.is_file, converted.parent.rglob("*")):
        assert not [path for path in paths if os.fsencode(path) in file.read_bytes()], file


def _restored(integers):
    return ops.dequantize_per_tensor(integers, 0.05, 0, -128, 127, torch.int8)


@pytest.mark.slow
def test_nothing_reads_past_a_tagged_input(aarch64, tmp_path):
    def quantised(function, *weight_shape):
        layer = Layer(function, *weight_shape)
        return lambda x: layer(_restored(x))

    def channels_last(layer):
        return lambda x: layer(x.permute(0, 3, 1, 2))

    layers = {
        "linear": (nn.Linear(7, 9), torch.ones(13, 7)),
        "depthwise": (channels_last(nn.Conv2d(5, 5, 3, groups=5)), torch.ones(1, 6, 6, 5)),
        "convolution": (channels_last(nn.Conv2d(3, 8, 2)), torch.ones(2, 5, 5, 3)),
        "int8_linear": (quantised(nn.functional.linear, 9, 7), torch.ones(13, 7, dtype=torch.int8)),
        "int8_convolution": (
            channels_last(quantised(nn.functional.conv2d, 8, 3, 2, 2)),
            torch.ones(2, 5, 5, 3, dtype=torch.int8),
        ),
    }
    programs = {name: latebind.export(layer, (x,)) for name, (layer, x) in layers.items()}
    path = latebind.package(programs, tmp_path / "layers.lbp", "aarch64")
    assert main(["runtime", "-o", str(tmp_path), "--target", "aarch64"]) == 0
    runtime = f"-I{tmp_path}/include", f"-L{tmp_path}/lib", "-llatebind", f"-Wl,-rpath,{tmp_path}/lib"
    source = Path(__file__).with_name("run_tagged.c")
    app = aarch64.build(tmp_path / "tagged", "-march=armv8.5-a+memtag", source, *runtime)
    tagging = "-cpu", "max,sve=off,sme=off"
    aarch64.run(*tagging, app, path, "past the end", status=-signal.SIGSEGV)
    found = torch.tensor([*map(float, aarch64.run(*tagging, app, path).stdout.split())])
    expected = torch.stack([layer(x).flatten()[0] for layer, x in layers.values()])
    torch.testing.assert_close(found, expected.detach(), rtol=1e-4, atol=1e-4)
