"""What `latebind.package` refuses."""

import pytest
import torch

import latebind


def test_every_operator_without_native_code_is_listed_with_its_line(tmp_path):
    def spectral(x):
        values = torch.linalg.eigvalsh(x)
        return values + torch.linalg.matrix_exp(x)

    program = latebind.export(spectral, (torch.eye(3),))
    with pytest.raises(latebind.CompileError) as caught:
        latebind.package(program, tmp_path / "model.lbp")
    for expected in ("test_building.py:", "values = torch.linalg.eigvalsh(x)", "aten.linalg_matrix_exp"):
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
