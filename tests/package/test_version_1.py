"""A package that release 0.1.0 wrote still opens, and no change to its manifest crashes a reader.

It holds this model, exported for up to 100 rows, and needs x86-64 with glibc 2.34:

    def forward(self, x):  # with the buffers calls = 0.0 and scale = [2.0, 3.0]
        self.calls += 1
        return {"kept": x[x[:, 0] > 0] * self.scale, "calls": self.calls}
"""

import copy
import ctypes
import lzma
import platform
import random
from pathlib import Path

import pytest
import torch

import latebind
from latebind._cli import main
from latebind._package import container, cpu_code, machines

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the file holds x86-64 code")


@pytest.fixture(scope="module")
def version_1(folder):
    path = folder / "version_1.lbp"
    path.write_bytes(lzma.decompress(Path(__file__).with_name("version_1.lbp.xz").read_bytes()))
    return path


def c_library_loads(library, path):
    package = ctypes.c_void_p()
    status = library.lbp_load(bytes(path), 1, ctypes.byref(package))
    library.lbp_free(package)
    return status == 0


@pytest.fixture(scope="module")
def c_library():
    return ctypes.CDLL(cpu_code.c_library(machines.for_target("cpu")))


def test_it_runs(version_1, c_library):
    assert c_library_loads(c_library, version_1)
    run = latebind.load(version_1)
    for calls, x in enumerate((torch.randn(100, 2), torch.ones(0, 2), torch.ones(1, 2)), 1):
        expected = {"kept": x[x[:, 0] > 0] * torch.tensor([2.0, 3.0]), "calls": torch.tensor(float(calls))}
        torch.testing.assert_close(run(x), expected)


def test_it_has_contexts(version_1):
    run, x = latebind.load(version_1), torch.ones(1, 2)
    run(x)
    other = run.context()
    assert [each(x)["calls"] for each in (run, other, run)] == [2, 1, 3]
    run.reset()
    assert [each(x)["calls"] for each in (run, other)] == [1, 2]


def places(node):
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from places(node[key])


def test_a_malformed_manifest_loads_or_raises_package_error(version_1, c_library, tmp_path):
    file, blobs = container.read(version_1), container.Blobs()
    blobs.add(file.memory[file.blobs_start :])
    choose, refused = random.Random(0).choice, 0
    for _ in range(300):
        manifest = copy.deepcopy(file.manifest)
        node, key = choose(list(places(manifest)))
        node[key] = choose([None, -1, 0, 64, 5000, 2**63 - 1, 2**70, 0.5, "", "x", True, [], {}, [[]]])
        (tmp_path / "altered.lbp").write_bytes(b"".join(container.serialise(manifest, blobs)))
        assert main(["inspect", str(tmp_path / "altered.lbp")]) in (0, 1)
        c_library_loads(c_library, tmp_path / "altered.lbp")
        try:
            latebind.load(tmp_path / "altered.lbp")
        except latebind.PackageError:
            refused += 1
    assert 100 < refused < 300
