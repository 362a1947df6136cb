"""Old, known and unknown releases of PyTorch."""

import importlib.metadata
import os
import subprocess
import sys

import pytest
import torch
from packaging.requirements import Requirement

from latebind import _self_check, _torch_release
from latebind._torch_private.patches import self_checks

NEXT = f"{_torch_release.NEWEST[0]}.{_torch_release.NEWEST[1] + 1}.0"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LATEBIND_CACHE_DIR", str(tmp_path))


@pytest.mark.filterwarnings("error")
def test_known_releases_are_accepted_in_silence_and_older_ones_refused():
    for version in ("2.11.0+cpu", "2.16.0a0+git1"):
        _torch_release.check(version)
    with pytest.raises(ImportError, match=r"supports torch 2\.11 to .* 2\.10\.1 is"):
        _torch_release.check("2.10.1")


@pytest.mark.slow
def test_a_newer_release_is_checked_once_and_gets_a_warning(monkeypatch):
    state = torch.get_rng_state()
    for _ in range(2):
        with pytest.warns(UserWarning, match=f"torch {NEXT} is installed"):
            _torch_release.check(NEXT)
        monkeypatch.setattr(_self_check, "run", None)
    assert torch.get_rng_state().equal(state)


def test_a_hook_that_pytorch_no_longer_calls_is_named(monkeypatch, tmp_path):
    program, _, targets = self_checks.CHECKS[0]
    moved = {"frames": targets["frames"], "moved": (torch.nn.GRU, "forward")}
    monkeypatch.setattr(self_checks, "CHECKS", [(program, False, moved)])
    torch.compiler.reset()
    with pytest.raises(ImportError, match=r"failed, in: moved\.\nPyTorch no longer calls"):
        _torch_release.check(NEXT)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_private_name_that_is_gone_is_blamed_on_its_hook():
    script = f"""
import torch, torch._dynamo
torch.__version__ = type(torch.__version__)("{NEXT}")
del torch._dynamo.utils.run_node
torch.compile(torch.sin, backend="latebind")
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=os.environ)
    assert "ImportError: latebind does not work with torch" in result.stderr
    assert "failed, in: node_evaluation." in result.stderr


def test_no_dependency_makes_pip_replace_torch():
    seen, pending = {"torch"}, ["executorch", "triton", "sympy", "flatbuffers"]
    while pending:
        seen.add(name := pending.pop())
        for needed in map(Requirement, importlib.metadata.requires(name) or ()):
            if needed.marker is None or needed.marker.evaluate({"extra": ""}):
                assert needed.name != "torch" or not needed.specifier, name
                pending += {needed.name} - seen
