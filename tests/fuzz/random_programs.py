"""From a seed to a program of tensor operations, and the calls to try it on."""

import functools
import importlib.util
import random
import re
import sys
from dataclasses import dataclass

import torch

from fuzz.grammar import CONSUMERS, ENDINGS, MUTATIONS, PARTS, PRODUCERS

_DTYPES = (*[torch.float32] * 5, torch.float64, torch.int64, torch.int32)
# Around the widths of vectors, and the lengths up to which reductions are unrolled.
_FIXED_WIDTHS = (1, 2, 3, 4, 8, 9, 16, 17, 33)
# Eager has no gradient for the first two, `topk` may break ties either way, and a narrow dtype rounds.
_NO_EXACT_GRADIENT = re.compile(r"unique|^jagged.*sum|topk|\$dtype")


def imported(path, source):
    """The module is written to a file, since export reads the source of a function that branches."""
    path.write_text(source)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _expanded(template, chance, names):
    chosen = {
        "a": names[-1],
        "b": chance.choice(names),
        "k": chance.randint(1, 5),
        "c": chance.randint(-2, 2),
    }

    def part(match):
        if match[1] not in chosen:
            chosen[match[1]] = expand(chance.choice(PARTS[match[1]]))
        return str(chosen[match[1]])

    expand = functools.partial(re.compile(r"\$(\w+)").sub, part)
    return expand(template)


@dataclass(frozen=True)
class Program:
    """A function of the matrices `x` and `y`. At least one of its steps has a size that depends on data."""

    seed: int
    source: str
    dtype: torch.dtype
    widths: tuple  # of each matrix; None if it varies
    kind: str = "tensors"  # or "gradients"
    edges = ("no rows", "one row", "tiny", "all low", "all high")
    widest_dtype = torch.float64

    @staticmethod
    def from_seed(seed, most_steps, kind="tensors"):
        chance, names, lines = random.Random(seed), ["y", "x"], []
        tables = [
            PRODUCERS if chance.random() < 0.2 else CONSUMERS for _ in range(chance.randint(2, most_steps))
        ]
        tables[chance.randrange(len(tables) - 1)] = PRODUCERS
        for number, table in enumerate(tables):
            if kind == "gradients":
                table = [line for line in table if not _NO_EXACT_GRADIENT.search(line)]
            lines.append(f"t{number} = {_expanded(chance.choice(table), chance, names)}")
            names.append(f"t{number}")
        if chance.random() < 0.1:
            lines.insert(chance.randint(1, len(lines)), _expanded(chance.choice(MUTATIONS), chance, ["t0"]))
        results = [_expanded(chance.choice(ENDINGS), chance, names)]
        results += [name for name in names[2:-1] if chance.random() < 0.15]
        lines.append(f"return ({', '.join(results)},)")
        source = "\n    ".join(["def program(x, y):", *lines])
        widths = tuple(chance.choice(_FIXED_WIDTHS) if chance.random() < 0.6 else None for _ in range(2))
        dtypes = [dtype for dtype in _DTYPES if dtype.is_floating_point or kind != "gradients"]
        return Program(seed, source, chance.choice(dtypes), widths, kind)

    def __str__(self):
        return f"# seed {self.seed}, {self.kind}: {self.dtype}, widths {self.widths}\n{self.source}"

    def function(self, folder):
        source = f"from fuzz.grammar import *\n\n{self.source}\n"
        return imported(folder / f"{self.kind}_{self.seed}.py", source).program

    def dynamic_shapes(self):
        return tuple(
            {dim: torch.export.Dim(f"{name}{dim}") for dim in range(1 if width else 2)}
            for name, width in zip("xy", self.widths, strict=True)
        )

    def calls(self):
        """By name. The large one has enough elements for two threads."""
        chance, generator = random.Random(self.seed), torch.Generator().manual_seed(self.seed)

        def matrices(rows, columns, low=-3, high=4):
            shapes = [(chance.choice(rows), width or chance.choice(columns)) for width in self.widths]
            return tuple(
                torch.randint(low, high, shape, generator=generator).to(self.dtype) for shape in shapes
            )

        width = self.widths[0] or chance.randint(2, 70)
        rows = chance.randint(85000, 95000) // width
        if "jagged" in self.source:  # Eager pads each segment to the length of them all.
            rows = min(rows, 300)
        large = torch.randint(-3, 4, (rows, width), generator=generator)
        return {
            "ordinary": matrices(range(5, 40), range(2, 20)),
            "no rows": matrices([0], range(3)),
            "one row": matrices([1], range(1, 4)),
            "tiny": matrices(range(4), range(4)),
            "all low": matrices(range(2, 20), range(1, 10), -5, -2),
            "all high": matrices(range(2, 20), range(1, 10), 3, 6),
            "several blocks": matrices(range(60, 300), range(1, 70)),
            "large": (large.to(self.dtype), matrices(range(30, 90), range(1, 70))[1]),
        }
