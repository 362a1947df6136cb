"""A .pte with several methods, from C++. `package/test_methods.py` calls one from Python."""

import subprocess
from pathlib import Path

import pytest
from package.test_methods import Listener, programs_of

import latebind

PROJECT = """
cmake_minimum_required(VERSION 3.19)
project(app CXX)
find_package(executorch CONFIG REQUIRED)
add_subdirectory(listener-sources)
add_executable(app {source})
target_link_libraries(app PRIVATE latebind_listener ${{EXECUTORCH_LIBRARIES}})
"""


@pytest.mark.slow
def test_the_methods_of_a_module_share_a_context(native, tmp_path):
    path = latebind.to_executorch(
        programs_of(Listener(), "count", "listen", "spin"), tmp_path / "listener.pte"
    )
    source, build = Path(__file__).with_name("check_methods.cpp"), tmp_path / "build"
    (tmp_path / "CMakeLists.txt").write_text(PROJECT.format(source=source))
    subprocess.run(
        ["cmake", "-S", tmp_path, "-B", build, f"-DCMAKE_PREFIX_PATH={native.executorch}"], check=True
    )
    subprocess.run(["cmake", "--build", build], check=True)
    assert "the call was interrupted" in native.run(build / "app", path).stderr
