"""A loaded file's state survives a failed call, and is never shared with a copy."""

import copy
import pickle
import subprocess
from pathlib import Path

import pytest
import torch
from torch.export import Dim
from torch.testing import assert_close

import latebind
from latebind._package import building, undo
from latebind._package.files import read
from latebind._pipeline import plan


class Memory(torch.nn.Module):
    """Writes its state in every way, and only then reads `table`, which can fail."""

    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("keys", torch.zeros(2, 1000, 8))
        self.register_buffer("counts", torch.zeros(5000))
        self.register_buffer("average", torch.ones(5000))

    def forward(self, slots, probes):
        self.calls += 1
        self.keys.index_copy_(1, slots, self.calls.expand(2, slots.shape[0], 8))
        self.keys[:, 0, 3] += 1
        self.counts.index_add_(0, slots[slots > 2] * 5, self.calls.expand(slots.shape[0])[slots > 2])
        self.average.mul_(0.5).add_(self.counts)
        table = self.keys.sum((0, 2)) + self.counts[::5] + self.average[::5]
        return table[probes], table.sum()


@pytest.fixture(scope="module")
def program():
    shapes = {0: Dim("slots", max=5000)}, {0: Dim("probes", max=100)}
    return latebind.export(Memory(), (torch.arange(4), torch.arange(3)), dynamic_shapes=shapes)


@pytest.fixture(scope="module")
def lbp(program, folder):
    return latebind.package(program, folder / "memory.lbp")


@pytest.fixture(scope="module")
def pte(program, folder):
    return latebind.to_executorch(program, folder / "memory.pte", capacity={"output.0": 10})


@pytest.fixture(params=["lbp", "pte"])
def path(request):
    return request.getfixturevalue(request.param)


def test_a_failed_call_leaves_the_state_as_it_was(path):
    run, model, probes = latebind.load(path), Memory(), torch.tensor([0, 1, 7, 999])
    for slots in ([], [7], [0, 1, 999], list(range(1000))):
        slots = torch.tensor(slots, dtype=torch.int64)
        for failing in ((slots, probes + 1), (torch.cat([slots, torch.tensor([1000])]), probes)):
            with pytest.raises(IndexError):
                run(*failing)
        assert_close(run(slots[:2], probes), model(slots[:2], probes))


def test_an_output_beyond_its_capacity_leaves_the_state_as_it_was(pte):
    run, slots = latebind.load(pte), torch.tensor([3, 4])
    with pytest.raises(RuntimeError, match="needs a capacity of 11"):
        run(slots, torch.arange(11))
    assert_close(run(slots + 1, torch.arange(10)), Memory()(slots + 1, torch.arange(10)))


def test_a_failed_call_from_c_leaves_the_state_as_it_was(lbp, build_c):
    printed = subprocess.check_output([build_c(Path(__file__).with_name("fail_once.c")), lbp], text=True)
    assert float(printed) == pytest.approx(Memory()(torch.tensor([7]), torch.tensor([7]))[1].item())


def test_large_buffers_that_scatters_update_are_not_copied_whole(path):
    backups = {each["name"]: each["backup"] for each in read(path).manifest["weights"] if each["state"]}
    assert (backups["keys"], backups["counts"], backups["average"]) == (False, False, True)


def test_a_buffer_that_is_stored_last_is_copied_only_if_the_host_can_still_fail():
    class Previous(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("last", torch.zeros(3))

        def forward(self, x):
            change = x - self.last
            self.last.copy_(x)
            return change

    flat = building.flatten(latebind.export(Previous(), (torch.ones(3),)))
    assert undo.protect_state(flat, plan(flat.graph, flat.constant_inputs), host_may_fail=False) == {0}
    assert undo.protect_state(flat, plan(flat.graph, flat.constant_inputs), host_may_fail=True) == set()


def test_a_package_with_state_cannot_be_copied(path):
    run = latebind.load(path)
    for duplicate in (copy.copy, copy.deepcopy):
        with pytest.raises(TypeError, match=r"has state \(calls, .*Call `context"):
            duplicate(run)
    with pytest.raises(TypeError, match="Pass its path"):
        pickle.dumps(run)
