"""The memory that a .pte plans, and what conversion refuses."""

import os

import pytest
import torch
from torch.export import Dim

import latebind
from latebind._export.flatten import flatten_program
from latebind._mobile import output_planning
from latebind._package import building, container
from latebind._pipeline import plan


def export(function, most=100):
    return latebind.export(function, (torch.randn(5, 4),), dynamic_shapes=({0: Dim("rows", max=most)},))


def room(function, most=100, capacity=None):
    flat = flatten_program(program := export(function, most))
    lowered = plan(flat.graph, flat.constant_inputs)
    signature = building.describe(program, flat, lowered, "cpu", container.Blobs(), ())["signature"]
    capacities = output_planning.checked_capacities(capacity, signature["outputs"])
    (planned,) = output_planning.plan_outputs(signature, lowered, capacities)
    return planned["basis"], planned["sizes"]


def either(x):
    return x[1:] if x.sum() > 0 else torch.cat([x, x])


def pairs(x):
    kept = x[x[:, 0] > 0]
    return kept @ kept.T


BOUNDS = {
    "fixed": (lambda x: x.sum(0), ("fixed", [4])),
    "arithmetic": (lambda x: torch.cat([x, x, x])[::2], ("proven", [150, 4])),
    "selection": (lambda x: (x > 0).nonzero(), ("proven", [400, 2])),
    "unique": (lambda x: x.long().unique(), ("proven", [400])),
    "two counts": (pairs, ("proven", [100, 100])),
    "branch": (either, ("proven", [200, 4])),
    "count": (lambda x: torch.ones((x > 0).sum().item() + 1), ("proven", [401])),
    "clamped": (lambda x: torch.ones(x.sum().long().clamp(0, 7).item()), ("proven", [7])),
    "unbounded": (lambda x: torch.ones(x.sum().long().item(), 4), ("default", [2**20, 4])),
    "sum that may wrap": (lambda x: torch.ones(x.long().clamp(max=3).sum().item()), ("default", [2**22])),
}


@pytest.mark.parametrize("name", BOUNDS)
def test_an_output_takes_its_proven_bound(name):
    function, expected = BOUNDS[name]
    assert room(function) == expected


def test_a_huge_bound_is_not_planned():
    assert room(pairs, most=2**40) == ("too large", [2**26, 1])
    assert room(pairs, most=100_000, capacity=500) == ("set", [500, 1])


def test_only_a_named_capacity_lowers_a_proven_bound():
    assert room(pairs, capacity=500) == ("proven", [100, 100])
    assert room(pairs, capacity={"output": 500}) == ("set", [500, 1])
    assert room(pairs, capacity={"output": 10**6}) == ("proven", [100, 100])


def test_a_dimension_with_no_maximum_is_named(tmp_path):
    with pytest.raises(latebind.CompileError, match=r"dimension 0 of 'x', which is Dim\('rows'\)"):
        latebind.to_executorch(export(pairs, most=None), tmp_path / "model.pte")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"capacity": 0}, ValueError, "from 1 to"),
        ({"capacity": 1.5}, ValueError, "an integer"),
        ({"capacity": {"boxes": 3}}, ValueError, "'boxes', but the outputs whose size varies are: 'output'"),
        ({"target": "cuda"}, latebind.CompileError, "'cuda'"),
    ],
)
def test_mistaken_options_are_explained(options, error, message, tmp_path):
    with pytest.raises(error, match=message):
        latebind.to_executorch(export(pairs), tmp_path / "model.pte", **options)
    assert not list(tmp_path.iterdir())


def test_a_failed_write_leaves_the_old_files(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    (path := tmp_path / "model.pte").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space left"):
        latebind.to_executorch(export(lambda x: x + 1), path)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == b"old"


if os.uname().machine != "aarch64":

    def test_what_aarch64_lacks_is_named(aarch64, tmp_path, monkeypatch):
        program = latebind.export(torch.nn.Linear(4, 4), (torch.ones(2, 4),))
        monkeypatch.setenv("LATEBIND_CACHE_DIR", str(tmp_path))
        monkeypatch.setenv("PIP_NO_INDEX", "1")
        with pytest.raises(latebind.CompileError, match=r"(?s)pip could not fetch.*pip install --target"):
            latebind.package(program, tmp_path / "model.lbp", "aarch64")
        monkeypatch.setenv("LATEBIND_AARCH64_EXECUTORCH", str(tmp_path))
        with pytest.raises(latebind.CompileError, match="lacks ExecuTorch's aarch64 libraries"):
            latebind.package(program, tmp_path / "model.lbp", "aarch64")
        monkeypatch.setenv("LATEBIND_AARCH64_CXX", "no-such-compiler")
        with pytest.warns(UserWarning, match="(?s)libmodel.so is left out.*apt install g"):
            latebind.to_executorch(program, tmp_path / "model.pte", "aarch64")
