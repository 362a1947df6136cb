"""The cache of compiled code, and the search for a compiler."""

import ctypes
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from latebind import CompileError, runtime_ext
from latebind.codegen import toolchain

RUNTIME = toolchain.Runtime(runtime_ext.INCLUDE, runtime_ext.KERNELS)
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


@pytest.mark.parametrize("variable", ["CXX", "PATH"])
def test_a_missing_compiler_says_what_to_install(monkeypatch, variable):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv(variable, "no-such-thing")
    with pytest.raises(CompileError, match=r"apt install g\+\+"):
        build()
