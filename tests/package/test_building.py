"""What `latebind.package` builds, and what it refuses."""

import platform

import pytest
import torch

import latebind
from latebind._package import container


def test_every_operator_without_native_code_is_listed_with_its_line(tmp_path):
    def spectral(x):
        values = torch.special.bessel_j0(x)
        return values + torch.linalg.matrix_exp(x)

    program = latebind.export(spectral, (torch.eye(3),))
    with pytest.raises(latebind.CompileError) as caught:
        latebind.package(program, tmp_path / "model.lbp")
    for expected in ("test_building.py:", "values = torch.special.bessel_j0(x)", "aten.linalg_matrix_exp"):
        assert expected in str(caught.value)
    assert not list(tmp_path.iterdir())


def test_mistaken_arguments_are_explained(tmp_path):
    program = latebind.export(torch.nn.ReLU(), (torch.ones(3),))
    with pytest.raises(TypeError, match=r"Call latebind\.export"):
        latebind.package(torch.nn.ReLU(), tmp_path / "model.lbp")
    with pytest.raises(latebind.CompileError, match="'riscv64'"):
        latebind.package(program, tmp_path / "model.lbp", target="riscv64")
    with pytest.raises(FileNotFoundError, match="missing"):
        latebind.package(program, tmp_path / "missing" / "model.lbp")


def test_a_dtype_that_cannot_cross_the_boundary_is_named(tmp_path):
    program = latebind.export(lambda codes: codes, (torch.ones(3, dtype=torch.uint16),))
    with pytest.raises(latebind.CompileError, match="'codes', which has dtype uint16"):
        latebind.package(program, tmp_path / "model.lbp")


if platform.machine() == "x86_64":

    def test_avx512_code_can_be_asked_for_on_any_machine(tmp_path, monkeypatch):
        monkeypatch.setenv("LATEBIND_CPU_LEVEL", "x86-64-v4")
        x = torch.randn(100)
        path = latebind.package(latebind.export(lambda x: x[x > 0].exp(), (x,)), tmp_path / "model.lbp")
        levels = [each["level"] for each in container.read(path).manifest["code"]]
        assert levels == ["x86-64", "x86-64-v3", "x86-64-v4"]
        torch.testing.assert_close(latebind.load(path)(x), x[x > 0].exp())
