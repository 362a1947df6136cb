"""The project installs from a wheel and from git, and its examples run."""

import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
USE_THE_EXAMPLES_MODEL = """
import runpy, sys, torch

example = runpy.run_path(sys.argv[1])
model = example["Postprocess"]()
fast = torch.compile(model, backend="latebind", fullgraph=True)
for confident in (300, 1, 0):
    image = example["detector_output"](confident)
    torch.testing.assert_close(fast(*image), model(*image), rtol=1e-5, atol=1e-4)
for name in ("latebind", "latebind.lowering", "latebind.codegen", "latebind.runtime_ext"):
    assert sys.modules[name].__file__.startswith(sys.argv[2]), sys.modules[name]
"""


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr


def pip(*arguments):
    run(sys.executable, "-m", "pip", *arguments, "--quiet", "--no-deps")


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_copy_runs_outside_the_checkout(origin, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "__pycache__", "*.egg-info"))
    if origin == "wheel":
        pip("wheel", source, "--wheel-dir", tmp_path)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
        for command in (("init",), ("add", "."), (*identity, "commit", "-m", "Snapshot")):
            run("git", *command, cwd=source)
        requirement = f"git+{source.as_uri()}"
    pip("install", requirement, "--target", site)
    shutil.rmtree(source)
    script = USE_THE_EXAMPLES_MODEL, ROOT / "examples" / "detector.py", site
    run(sys.executable, "-c", *script, cwd=tmp_path, env={**os.environ, "PYTHONPATH": str(site)})


def test_the_detector_example_compiles_once(capsys):
    runpy.run_path(str(ROOT / "examples" / "detector.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert "Fallbacks to ATen: none" in printed
    assert printed.endswith("Compilations: 1\n")


def test_the_experts_example_trains_as_eager_does(capsys):
    runpy.run_path(str(ROOT / "examples" / "finetune_experts.py"), run_name="__main__")
    assert "The weights agree with eager's. Compilations: 1\n" in capsys.readouterr().out


def test_the_sentence_example_matches_eager(capsys):
    runpy.run_path(str(ROOT / "examples" / "sentence_embeddings.py"), run_name="__main__")
    assert "closest to 'A kitten is resting on a rug.'" in capsys.readouterr().out
