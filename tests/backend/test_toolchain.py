"""The cache of compiled code, and the search for a compiler."""

import ctypes
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import latebind
from latebind import CompileError, runtime_ext
from latebind.codegen import cache as cache_module
from latebind.codegen import toolchain
from latebind.codegen.cpp import source_file
from support import assert_agrees

RUNTIME = toolchain.Runtime(*runtime_ext.FOLDERS)
SOURCE = 'extern "C" __attribute__((visibility("default"))) int answer() { return 42; }'


@pytest.fixture
def cache(tmp_path, monkeypatch):
    folder = tmp_path / "a folder; with $odd 'characters'"
    monkeypatch.setenv("LATEBIND_CACHE_DIR", str(folder))
    return folder


def build(source=SOURCE):
    return toolchain.Toolchain.for_this_machine(RUNTIME).shared_library(source)


def test_a_warm_cache_runs_no_compiler(cache, monkeypatch):
    first = build()
    monkeypatch.setattr(subprocess, "Popen", None)
    assert build() == first


def test_the_key_covers_the_source_the_flags_and_the_processor(cache, monkeypatch):
    libraries = {build(), build(SOURCE.replace("42", "43"))}
    monkeypatch.setenv("CXX", "g++ -O1")
    libraries.add(build())
    monkeypatch.setattr(toolchain, "_processor", lambda: "another")
    assert len(libraries | {build()}) == 4


@pytest.mark.parametrize(
    "damage", [lambda b: b[: len(b) // 2], lambda b: b"", lambda b: b[:99] + b"?" + b[100:]]
)
def test_a_damaged_entry_is_rebuilt(cache, damage):
    library = build()
    library.write_bytes(damage(library.read_bytes()))
    assert ctypes.CDLL(str(build())).answer() == 42


def test_racing_builds_all_get_a_whole_library(cache):
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: ctypes.CDLL(str(build())).answer(), range(4))) == [42] * 4
    assert len(list(cache.iterdir())) == 1


def test_a_failed_build_leaves_nothing_behind(cache):
    with pytest.raises(CompileError, match="failed"):
        build("this is not C++")
    assert not list(cache.iterdir())


def test_a_cache_that_cannot_be_written_is_worked_around(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("LATEBIND_CACHE_DIR", str(tmp_path / "file" / "cache"))
    with pytest.warns(UserWarning, match="LATEBIND_CACHE_DIR"):
        assert ctypes.CDLL(str(build())).answer() == 42


def test_code_runs_from_a_copy_if_the_cache_is_mounted_noexec(cache, monkeypatch):
    monkeypatch.setattr(cache_module, "_is_noexec", lambda path: path == cache)
    assert build().parent != cache
    assert ctypes.CDLL(str(build())).answer() == 42
    monkeypatch.setattr(cache_module, "_is_noexec", lambda path: True)
    with pytest.raises(CompileError, match=r"noexec.\nSet LATEBIND_CACHE_DIR"):
        build()


def test_a_full_cache_is_worked_around_or_named(cache, tmp_path, monkeypatch):
    def write(path):
        (Path("/dev/full") if cache in path.parents else path).write_bytes(b"built")

    with pytest.warns(UserWarning, match="No space left.*LATEBIND_CACHE_DIR"):
        assert cache_module.cached("entry", write).read_bytes().startswith(b"built")
    compiler = tmp_path / "compiler"
    compiler.write_text("#!/bin/sh\necho 'ld: final link failed: No space left on device' >&2; exit 1")
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    with pytest.raises(CompileError, match=r"No space left on device.\nSet LATEBIND_CACHE_DIR"):
        build()


@pytest.mark.parametrize("variable", ["CXX", "PATH"])
def test_a_missing_compiler_says_what_to_install(monkeypatch, variable):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv(variable, "no-such-thing")
    with pytest.raises(CompileError, match=r"apt install g\+\+"):
        build()


@pytest.mark.parametrize("cores", [1, 3])
def test_a_long_program_is_built_in_parts_and_its_repeated_layers_share_kernels(cores, monkeypatch, cache):
    def layers(x):
        for _ in range(3):
            x = x.cumsum(0).softmax(1)
        return x[x > 0.1]

    monkeypatch.setattr(source_file, "_LINES_PER_PART", 20)
    monkeypatch.setattr(source_file, "_LONG_HOST", 0)
    monkeypatch.setattr(toolchain, "_cores", lambda: cores)
    commands, run = [], subprocess.run
    monkeypatch.setattr(
        subprocess, "run", lambda command, **how: commands.append(command) or run(command, **how)
    )
    fast = torch.compile(layers, backend="latebind", fullgraph=True)
    assert_agrees(fast, layers, [(torch.randn(5, 9),)])
    assert any(f"-DLB_PARTS={cores}" in command for command in commands)
    assert len(re.findall(r"void scan_\d+\([^;]*\{", latebind.explain(layers, torch.randn(5, 9)).source)) == 1
