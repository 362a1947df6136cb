"""From a seed to a Python program that decides on data, and the calls to try it on."""

import random
import re
from collections import defaultdict
from dataclasses import dataclass

import torch

from fuzz.python_grammar import BASE, FEATURES, HOLDERS, PRELUDE
from fuzz.random_programs import imported

_MOST_DEPTH = 2
# How much likelier a line is for belonging to one of the program's features.
_FEATURE_WEIGHT = 3


def _indented(lines):
    return [f"    {line}" for line in lines]


class _Writer:
    def __init__(self, chance):
        self.chance, self.tables = chance, defaultdict(list)
        choices = [*FEATURES.values(), *FEATURES.values(), *map(chance.choice, HOLDERS)]
        self.features = [BASE]
        for feature in chance.sample(choices, chance.randint(1, 2)):
            if feature not in self.features:
                self.features.append(feature)
        for feature in self.features:
            for name, lines in feature.items():
                self.tables[name] += lines * (1 if feature is BASE else _FEATURE_WEIGHT)

    def expanded(self, template, tables, depth=0):
        def part(match):
            lines = tables[match[1]]
            if depth > 3:  # Some lines refer to their own table.
                lines = [line for line in lines if "$int" not in line]
            return self.expanded(self.chance.choice(lines), tables, depth + 1)

        return re.sub(r"\$(\w+)", part, template)

    def function(self, most_steps):
        setups = [line for feature in self.features for line in feature.get("setup", ())]
        results = [line for feature in self.features for line in feature.get("result", ())]
        self.leave = f"return {', '.join(results)}"
        body = self.expanded(" ; ".join(setups), BASE).split(" ; ")
        steps = self.chance.randint(2, most_steps)
        decision = self.chance.randrange(steps)
        for step in range(steps):
            is_plain = step != decision and self.chance.random() < 0.6
            body += self.step(self.tables) if is_plain else self.decision(self.tables, 1, in_loop=False)
        return ["def forward(self, x, y):", *_indented([*body, self.leave])]

    def step(self, tables):
        return self.expanded("$step", tables).split(" ; ")

    def block(self, tables, depth, in_loop):
        lines = self.step(tables)
        if depth < _MOST_DEPTH and self.chance.random() < 0.25:
            lines += self.decision(tables, depth + 1, in_loop)
        if self.chance.random() < 0.3:
            lines += self.step(tables)
        return _indented(lines)

    def decision(self, tables, depth, in_loop):
        test, kind = self.expanded("$test", tables), self.chance.random()
        if kind < (0.5 if in_loop else 0.08):
            exits = ["break", "continue"] * 3 if in_loop else [self.leave]
            return [f"if {test}:", f"    {self.expanded(self.chance.choice([*exits, '$failure']), tables)}"]
        if kind < 0.7:
            lines = [f"if {test}:", *self.block(tables, depth, in_loop)]
            if self.chance.random() < 0.35:
                other = self.chance.choice(["else:", "else:", "elif $test:"])
                lines += [self.expanded(other, tables), *self.block(tables, depth, in_loop)]
            return lines
        name = f"i{depth}"
        body = self.block(tables | {"int": [*tables["int"], name, name]}, depth, in_loop=True)
        if kind < 0.92:
            return [self.expanded("$loop:", tables).replace("{}", name, 1), *body]
        return [f"{name} = 0", f"while {name} < 3 and ({test}):", f"    {name} += 1", *body]


@dataclass(frozen=True)
class PythonProgram:
    """A module that keeps values in Python's objects, and changes them under branches and loops."""

    seed: int
    source: str
    kind: str = "python"  # or "compiled"
    edges = ("no elements", "one element", "all low", "all high", "zeros", "second", "third", "fourth")
    widest_dtype = torch.float64

    @staticmethod
    def from_seed(seed, most_steps, kind="python"):
        function = _Writer(random.Random(seed)).function(most_steps)
        source = "\n".join(["class Model(Stateful):", *_indented(function)])
        if (
            kind == "compiled"
        ):  # The weight holds ones, so it changes no value but gives each float a gradient.
            source = re.sub(r"\by(\.float\(\)| \* [12]\.0)", r"(self.weight * y\1)", source)
        return PythonProgram(seed, source, kind)

    def __str__(self):
        return f"# seed {self.seed}\n{self.source}"

    def function(self, folder):
        return imported(folder / f"python_{self.seed}.py", f"{PRELUDE}\n\n{self.source}\n").Model()

    def dynamic_shapes(self):
        return {0: torch.export.Dim("length")}, None

    def calls(self):
        generator = torch.Generator().manual_seed(self.seed)

        def vectors(length, low=-3, high=4):
            x, y = (torch.randint(low, high, (size,), generator=generator) for size in (length, 4))
            return x.float(), y

        return {
            "ordinary": vectors(5),
            "no elements": vectors(0),
            "one element": vectors(1),
            "all low": vectors(3, -5, -2),
            "all high": vectors(6, 3, 6),
            "zeros": vectors(2, 0, 1),
            "second": vectors(2),
            "third": vectors(7),
            "fourth": vectors(19),
        }
