"""Runs under AddressSanitizer: random programs, one program for each runtime kernel, and then an overflow."""

import dataclasses
import os
import sys
import warnings
from pathlib import Path
from unittest import mock

import torch
from operators.opinfo.bundle import Bundle

from fuzz.legs import ExportTrial, run_batch
from fuzz.random_programs import Program
from latebind.runtime_ext import libraries

# Each has `t`, the rows of `x` that a mask keeps.
KERNEL_CALLS = """
t.sort(0).values, t.sort(1).values, t.long().unique(), torch.searchsorted(x[:, 0].sort().values, t)
t @ y.T, t.T @ t, t[None] @ y[None, :1].mT
F.conv2d(F.pad(t[None, None], (1, 1, 1, 1)), torch.ones(5, 1, 3, 3), stride=2),
torch.view_as_real(torch.fft.rfft(F.pad(t[:50], (0, 0, 0, 1)), dim=0)),
torch.ops.latebind.segment_attention(*[t[:99, None]] * 3, *[offsets_at(t[:99, 1] > 1)] * 2, 0.1, True)
torchvision.ops.nms(torch.cat([t[:99, :2], t[:99, :2] + 2], 1), t[:99, 2], 0.3),
torch.randn_like(t), F.dropout(t), torch.randperm(t.shape[0])
""".strip().splitlines()


def kernel_programs():
    header = "import torchvision\n\ndef program(x, y):\n    t = x[x[:, 0] > 0]\n    return "
    return [
        Program(10**6 + n, header + calls, torch.float32, (17, 17)) for n, calls in enumerate(KERNEL_CALLS)
    ]


def overflow(folder):
    """Writes one element past a scratch block, to show that this would have been seen."""
    program = Program(0, "def program(x, y):\n    return (x + 1,)", torch.float32, (1, 1))
    trial = ExportTrial(program, folder)
    trial.compile()
    start = "  Memory::Slot slots["
    assert start in trial.code.source
    source = trial.code.source.replace(start, f"  Scratch<f32>(host, 3)[3] = 0;\n{start}")
    trial.code = dataclasses.replace(trial.code, source=source)
    trial.run(["cpu"], Bundle([source]))


def main(first, count, folder):
    warnings.simplefilter("ignore")
    programs = [*(Program.from_seed(seed, 3) for seed in range(first, first + count)), *kernel_programs()]
    for program, outcome in zip(programs, run_batch(programs, folder, ["cpu"]), strict=True):
        assert outcome.calls["cpu"] and not outcome.faults, "\n".join([str(program), *outcome.faults])
    print(f"{len(programs)} programs ran cleanly", flush=True)
    overflow(folder)


if __name__ == "__main__":
    del os.environ["LD_PRELOAD"]  # It would slow the compiler.
    # XNNPACK is loaded in a way that the sanitizer forbids.
    with mock.patch.object(libraries, "xnnpack_path", lambda: None):
        main(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
