"""A packed weight takes the place of its original, once for all the places and methods that use it."""

import subprocess
import sys

import pytest
import torch
from torch.export import Dim

import latebind
from latebind._package.files import read
from support import assert_agrees

ROWS = ({0: Dim("rows", max=50)},)
MEASURE = """
import sys, torch, latebind

def resident():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) << 10 for line in status if line.startswith("RssAnon"))

load, tokens = latebind.load, torch.tensor([1, 2])
before = resident()
run = load(sys.argv[1])
contexts = [run.context() for _ in range(10)]
for context in contexts:
    context.once(tokens), context.twice(tokens)
print(resident() - before)
"""


class Speller(torch.nn.Module):
    """Its last layer is its table of embeddings."""

    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(8192, 1024)
        self.layers = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(16)))

    def once(self, tokens):
        return self.layers(self.table(tokens)) @ self.table.weight.T

    def twice(self, tokens):
        return self.layers(self.layers(self.table(tokens)))


class Uses(torch.nn.Module):
    """Each weight covers several pages, and all but the first are also read after they have been packed."""

    def __init__(self):
        super().__init__()
        for name in ("only", "halves", "both_ways", "summed", "returned", "squared", "narrow", "late"):
            setattr(self, name, torch.nn.Parameter(torch.randn(96, 96) / 10))
        self.alias = torch.nn.Parameter(self.summed.data)

    def products(self, x):
        x = x @ self.only @ self.halves[:, :48].repeat(1, 2) @ self.halves @ self.both_ways
        return x @ self.summed @ self.returned @ self.squared @ self.narrow @ self.late

    def others(self, x):
        x = x @ self.only @ self.both_ways.T * self.alias.sum(0) @ (self.squared @ self.squared)
        if x.sum() > 0:
            x = x @ self.late[:, 32:] @ self.late[32:]
        return x @ self.narrow[:, :3], self.returned


def packaged(model, names, example, path):
    programs = {name: latebind.export(getattr(model, name), example, dynamic_shapes=ROWS) for name in names}
    return latebind.package(programs, path)


@torch.no_grad()
def test_a_weight_is_dropped_only_when_nothing_can_read_it(tmp_path):
    model = Uses()
    model.both_ways.copy_(model.both_ways.half())  # These two are packed in 16 bits.
    model.late.copy_(model.late.bfloat16())
    path = packaged(model, ["products", "others"], (torch.randn(3, 96),), tmp_path / "uses.lbp")
    counts = {each["name"]: each["packings"] for each in read(path).manifest["weights"] if "packings" in each}
    assert counts == {"only": 1, "both_ways": 2, "narrow": 2, "late": 3}
    run = latebind.load(path)
    for rows in (1, 0, 20):
        x = torch.randn(rows, 96)
        for name, sign in [("products", 1), ("others", 1), ("others", -1), ("products", -1)]:
            assert_agrees(getattr(run, name), getattr(model, name), [(sign * x,)], atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@torch.no_grad()
def test_a_loaded_package_holds_its_weights_once(tmp_path):
    model = Speller()
    path = packaged(model, ["once", "twice"], (torch.tensor([1, 2, 3]),), tmp_path / "speller.lbp")
    held = int(subprocess.check_output([sys.executable, "-c", MEASURE, path]))
    assert held < 1.2 * sum(each.nbytes for each in model.parameters())
    run = latebind.load(path)
    assert_agrees(
        run.once, model.once, [(torch.arange(count),) for count in (1, 0, 20, 2)], atol=1e-4, rtol=1e-4
    )
