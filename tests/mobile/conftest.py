"""Builds and runs C++ against ExecuTorch, for this machine and for aarch64 under QEMU."""

import os
import shutil
import subprocess

import pytest

from latebind._package import machines


class Platform:
    def __init__(self, target):
        if target == "aarch64" and not all(map(shutil.which, ("aarch64-linux-gnu-g++", "qemu-aarch64"))):
            pytest.skip("needs a cross compiler and QEMU (apt install g++-aarch64-linux-gnu qemu-user)")
        self.target, self.machine = target, machines.for_target(target)
        self.executorch = self.machine.executorch_libraries().parent
        emulator = ["qemu-aarch64", "-cpu", "cortex-a76", "-L", "/usr/aarch64-linux-gnu"]
        self.emulator = emulator if self.machine.is_cross else []

    def build(self, output, *arguments):
        """Unoptimised, which is quicker: the models' libraries do the work."""
        include, lib = self.executorch / "include", self.executorch / "lib"
        flags = [
            *("-std=c++17", "-DC10_USING_CUSTOM_GENERATED_MACROS", "-DET_EVENT_TRACER_ENABLED"),
            *(f"-I{include}", f"-I{include}/executorch/runtime/core/portable_type/c10"),
            *("-Wl,--no-as-needed", f"-Wl,-rpath,{lib}"),
        ]
        libraries = [lib / name for name in machines.EXECUTORCH_LIBRARIES]
        subprocess.run(
            [self.machine.compiler.command[0], *flags, *arguments, *libraries, "-o", output], check=True
        )
        return output

    def run(self, *command, status=0, **environment):
        environment["PATH"] = os.environ["PATH"]
        result = subprocess.run(
            [*self.emulator, *command],
            capture_output=True,
            text=True,
            errors="replace",
            timeout=300,
            env=environment,
        )
        assert result.returncode == status, result.stdout + result.stderr[-4000:]
        return result


@pytest.fixture(scope="session", params=machines.TARGETS)
def platform(request):
    return Platform(request.param)


@pytest.fixture(scope="session")
def native():
    return Platform("cpu")


@pytest.fixture(scope="session")
def aarch64():
    return Platform("aarch64")
