"""Items and attributes chosen by data."""

import pytest
import torch
from export.harness import check

import latebind

NUMBERS = (0, 2, 11)


class Experts(torch.nn.Module):
    def __init__(self, choose):
        super().__init__()
        self.choose = choose
        self.named = torch.nn.ModuleDict({f"expert_{n}": torch.nn.Linear(1, 1) for n in NUMBERS})
        self.bare = torch.nn.ModuleDict({str(n): torch.nn.Linear(1, 1) for n in NUMBERS})

    def forward(self, x, choice):
        result = torch.zeros_like(x)
        for index in choice.unique():
            rows = choice == index
            result[rows] = self.choose(self, index, x[rows])
        return result


def by_f_string(self, index, x):
    return self.named[f"expert_{index}"](x)


def by_attribute(self, index, x):
    name = f"expert_{int(index)}"
    return getattr(self.named, name)(x)


def by_str(self, index, x):
    return self.bare[str(int(index))](x)


def by_integer(self, index, x):
    return x * {0: 2.0, 2: -1.0, 11: 0.5}[int(index)]


def by_membership(self, index, x):
    return x * 2 if f"expert_{int(index)}" in self.named else x


def by_get(self, index, x):
    return x * {"2": 2.0}.get(f"{int(index)}", 1.0)


def calls():
    return [(torch.randn(len(c), 1), torch.tensor(c, dtype=torch.int64)) for c in ([11, 0, 2, 0], [], [2])]


@pytest.mark.parametrize("choose", [by_f_string, by_attribute, by_str, by_integer])
def test_a_key_from_data(choose):
    program = check(Experts(choose), calls())
    with pytest.raises(AttributeError if choose is by_attribute else KeyError):
        program.module()(torch.ones(1, 1), torch.tensor([1]))


@pytest.mark.parametrize("choose", [by_membership, by_get])
def test_other_uses_of_such_a_string_are_refused(choose):
    with pytest.raises(latebind.CaptureError, match="a string that depends on data"):
        latebind.export(Experts(choose), calls()[0])
