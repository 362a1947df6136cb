"""Packages in C programs, which have no Python, libtorch or compiler."""

import platform
import subprocess
from pathlib import Path

import pytest

DETECTIONS = """\
input boxes [?, 4]
input logits [?, 3]
output output.boxes [?, 4]
output output.scores [?]
output output.labels [?]
0 boxes
1 boxes
  class 0, score 0.953, at 0 0 10 10
40 boxes
  class 0, score 0.953, at 0 0 10 10
  class 1, score 0.952, at 20 0 30 10
  class 2, score 0.951, at 40 0 50 10
libtorch mapped: no, libpython mapped: no
"""


def output_of(*command, **settings):
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, **settings)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_the_example_gets_no_box_one_and_many(example, detector, tmp_path):
    nowhere = {"HOME": str(tmp_path), "TMPDIR": str(tmp_path)}
    assert output_of(example, detector, env=nowhere, cwd=tmp_path).split("\n", 1)[1] == DETECTIONS
    assert not list(tmp_path.iterdir())


def test_strides_errors_state_threads_and_fork(build_c, ledger):
    output_of(build_c(Path(__file__).with_name("check_api.c")), ledger)


if platform.machine() == "x86_64":

    def test_the_level_can_be_lowered(example, detector):
        output = output_of(example, detector, env={"LATEBIND_CPU_LEVEL": "x86-64-v2"})
        assert output == f"code for x86-64\n{DETECTIONS}"

    @pytest.mark.parametrize(
        ("processor", "level"),
        [
            ("qemu64", "x86-64"),
            ("SandyBridge", "x86-64"),
            ("Haswell,-fma", "x86-64"),
            ("Haswell,-xsave", "x86-64"),
            ("Haswell", "x86-64-v3"),
        ],
    )
    def test_an_older_processor_gets_code_that_it_can_run(example, detector, emulator, processor, level):
        assert output_of(emulator, "-cpu", processor, example, detector) == f"code for {level}\n{DETECTIONS}"
