"""Two models as sources, each with a script of calls that `run_script.c` and `RunScript.java` can follow.

A line is a context's number and a method, then a count of tensors. A tensor is its dtype's number, its
rank, its sizes and its elements. The runners print each call's results in the same form, or its error.
"""

import copy
import math
import runpy
import shlex
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.export import Dim
from torch.utils._pytree import tree_leaves

import latebind

HERE = Path(__file__).parent
_DTYPES = {torch.int64: 5, torch.float32: 8}


class Decoder(torch.nn.Module):
    """Reads tokens into a cache that grows, and continues them until it repeats one."""

    def __init__(self):
        super().__init__()
        self.embed, self.head, self.cache = (
            torch.nn.Embedding(50, 16),
            torch.nn.Linear(16, 50),
            torch.zeros(0, 16),
        )

    def read(self, tokens):
        self.cache = torch.cat([self.cache, self.embed(tokens)])
        return self.cache.sum(0)

    def decode(self, limit):
        cache, tokens = self.cache, torch.zeros(0, dtype=torch.int64)
        while len(tokens) < limit:
            token = self.head((cache @ cache[-1]).softmax(0) @ cache).argmax()[None]
            if (tokens == token).any():
                break
            cache, tokens = torch.cat([cache, self.embed(token)]), torch.cat([tokens, token])
        self.cache = cache
        return tokens


def _text(tensors):
    parts = ([_DTYPES[x.dtype], x.dim(), *x.shape, *x.flatten().tolist()] for x in tensors)
    return " ".join(map(str, [len(tensors), *(number for part in parts for number in part)]))


@dataclass
class Scripted:
    folder: Path
    expected: list  # for each call: its results as text, or None where it fails

    @property
    def arguments(self):
        return self.folder / "model.weights", self.folder / "script.txt"

    def objects(self, compiler, name, *flags):
        """Compiles the folder as its guide says to without CMake."""
        (self.folder / name).mkdir()

        def compiled(source):
            built = self.folder / name / f"{Path(source).stem}.o"
            command = [*compiler, "@compile_flags.txt", *flags, "-c", source, "-o", built]
            subprocess.run(command, cwd=self.folder, check=True)
            return built

        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(compiled, (self.folder / "sources.txt").read_text().split()))

    def link(self, compiler, objects, name, *flags):
        runner = HERE / "run_script.c"  # which is C++ too
        command = [*compiler, f"-I{self.folder}/include", runner, *objects, *flags, "-o", self.folder / name]
        subprocess.run(command, check=True)
        return self.folder / name

    def check(self, *command, **how):
        """The runner is given the weights and the script."""
        command = [*command, *self.arguments]
        finished = subprocess.run(command, capture_output=True, text=True, timeout=300, **how)
        assert finished.returncode == 0, (
            f"{shlex.join(map(str, command))}\n{finished.stdout}{finished.stderr}"
        )
        for line, expected in zip(finished.stdout.splitlines(), self.expected, strict=True):
            if expected is None:
                assert line.startswith("error: index"), line
                continue
            for ours, theirs in zip(line.split(), expected.split(), strict=True):
                assert math.isclose(float(ours), float(theirs), rel_tol=1e-4, abs_tol=1e-5), (line, expected)


def scripted(folder, model, programs, calls):
    latebind.to_sources(programs, folder)
    contexts, lines, expected = [copy.deepcopy(model) for _ in range(2)], [], []
    for context, method, *tensors in calls:
        lines.append(f"{context} {method} {_text(tensors)}\n")
        if method == "reset":
            contexts[context] = copy.deepcopy(model)
            continue
        try:
            expected.append(_text(tree_leaves(getattr(contexts[context], method)(*tensors))))
        except IndexError:
            expected.append(None)
    (folder / "script.txt").write_text("".join(lines))
    return Scripted(folder, expected)


def detector(folder):
    torch.manual_seed(0)
    model = runpy.run_path(str(HERE.parents[1] / "examples" / "package_detector.py"))["Detections"]()
    calls = [
        (torch.rand(n, 4).cumsum(1) * 9, torch.randn(n, 3) + shift) for n, shift in ((40, 0), (9, -9), (1, 3))
    ]
    calls.append((torch.rand(20_000, 4).cumsum(1), torch.randn(20_000, 3) - 3))  # enough for several threads
    program = latebind.export(model, calls[0], dynamic_shapes=[{0: Dim("anchors")}] * 2)
    return scripted(folder, model, program, [(0, "forward", *each) for each in calls])


def decoder(folder):
    torch.manual_seed(0)
    model, tensor = Decoder().requires_grad_(False), torch.tensor
    programs = {
        "read": latebind.export(model.read, (tensor([1, 2]),), dynamic_shapes=[{0: Dim("tokens")}]),
        "decode": latebind.export(model.decode, (tensor(0),)),
    }
    calls = [
        *((0, "read", tensor([3, 1, 4])), (1, "read", tensor([15])), (0, "decode", tensor(9))),
        *((1, "read", tensor([2, 99])), (1, "decode", tensor(4)), (0, "decode", tensor(0))),
        *((0, "reset"), (0, "read", tensor([7])), (1, "read", tensor([7]))),
    ]
    return scripted(folder, model, programs, calls)
