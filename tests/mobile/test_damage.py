"""Damaged files are refused, and never crash a reader. The fuzzing is seeded."""

from pathlib import Path

import pytest
import torch
from torch.export import Dim

import latebind
from latebind._mobile import pte
from latebind._package import container


class Running(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(40))
        self.register_buffer("table", torch.randn(100))

    def forward(self, x):
        self.total += self.table[-40:]
        return x[x > 0] + self.total[-1]


@pytest.fixture(scope="module")
def program():
    return latebind.export(Running(), (torch.randn(4),), dynamic_shapes=({0: Dim("n", max=16)},))


@pytest.fixture(scope="module")
def path(program, tmp_path_factory):
    return latebind.to_executorch(program, tmp_path_factory.mktemp("damage") / "model.pte")


def test_any_flipped_bit_or_truncation_is_refused(path):
    data, damaged = path.read_bytes(), path.with_name("damaged.pte")
    for at in range(0, len(data), 3):
        for version in (data[:at], data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :]):
            damaged.write_bytes(version)
            with pytest.raises(latebind.PackageError):
                latebind.load(damaged)


def test_a_newer_payload_is_refused(path):
    file, blobs = pte.read(path), container.Blobs()
    blobs.add(file.memory[file.blobs_start : -64])
    file.manifest["delegate"]["version"] = 3
    newer = path.with_name("newer.pte")
    newer.write_bytes(file.whole[: -len(file.memory)] + b"".join(container.serialise(file.manifest, blobs)))
    with pytest.raises(latebind.PackageError, match="payload has version 3"):
        latebind.load(newer)


def test_the_native_readers_under_sanitizers(path, native, tmp_path):
    sources = path.with_name("model-sources")
    # One file, so that ExecuTorch's headers are compiled once.
    parts = [
        sources / "src/executorch/backend.cpp",
        sources / "model.cpp",
        Path(__file__).with_name("fuzz_payload.cpp"),
    ]
    (tmp_path / "all.cpp").write_text("".join(f'#include "{part}"\n' for part in parts))
    flags = "-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-fwrapv", "-fno-rtti", "-w"
    includes = f"-I{sources}/include", f"-I{sources}/src"
    fuzzer = native.build(
        tmp_path / "fuzzer", *flags, *includes, tmp_path / "all.cpp", sources / "program.cpp"
    )
    (tmp_path / "payload").write_bytes(pte.read(path).memory)
    accepted, ran = map(int, native.run(fuzzer, tmp_path / "payload", "2000").stdout.split())
    assert 200 < accepted < 1800
    assert 200 < ran < 1800
