"""A package on someone else's server: an older one, and one with NumPy and no PyTorch."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import latebind
from latebind._package import container
from latebind.codegen import cache

# Those of glibc 2.28, and of the GCC 8 that came with it.
NEWEST_VERSIONS = {"GLIBC": (2, 28), "GLIBCXX": (3, 4, 25), "CXXABI": (1, 3, 11), "GCC": (7, 0, 0)}

WITHOUT_TORCH = """
import importlib.util, sys
import numpy as np
import latebind_runtime

assert importlib.util.find_spec("torch") is None
run = latebind_runtime.load(sys.argv[1])
totals, index = np.zeros((2, 3), np.float32), np.array([7, 9, 1])[::-2]
calls, transposed, _, count, *_ = run(totals, index)
assert (calls, count, totals.tolist()) == (1, 1, [[1] * 3, [7] * 3]) and (transposed == totals.T).all()
other = latebind_runtime.load(open(sys.argv[1], "rb").read()).context()
assert [each.forward(totals, index)[0] for each in (run, other)] == [2, 1]
run.reset()
assert run(totals, index)[0] == 1
for error, call in [
    (ValueError, lambda: run(totals.astype(float), index)),
    (ValueError, lambda: run(totals[::-1], index)),
    (ValueError, lambda: run(totals, index[:1])),
    (TypeError, lambda: run(totals)),
    (RuntimeError, lambda: run(totals, index + 50)),
    (AttributeError, lambda: run.backward),
    (latebind_runtime.PackageError, lambda: latebind_runtime.load(sys.executable)),
]:
    try:
        call()
    except error:
        continue
    raise AssertionError(error)

run = latebind_runtime.load(sys.argv[2])
assert run(np.array([1.00390625, 1.01171875, -2], np.float32), np.ones(3))[0].tolist() == [2, 2.03125, -4]
"""


@pytest.fixture(scope="module")
def mathematics(folder):
    def function(half, x):
        return half * 2, x.exp() + x.log() + x**x + x.hypot(x) + x % 0.3, torch.linalg.inv(x.diag())

    example = torch.ones(3, dtype=torch.bfloat16), torch.ones(3, dtype=torch.float64)
    return latebind.package(latebind.export(function, example), folder / "mathematics.lbp")


def test_a_package_runs_with_numpy_alone(ledger, mathematics, folder, build_c, tmp_path):
    for each in Path(np.__file__).parents[1].glob("numpy*"):
        (tmp_path / each.name).symlink_to(each)
    paths = {"PYTHONPATH": os.pathsep.join(map(str, [tmp_path, folder / "runtime" / "python"]))}
    subprocess.run([sys.executable, "-S", "-c", WITHOUT_TORCH, ledger, mathematics], env=paths, check=True)


def test_a_loaded_package_takes_numpy_arrays(ledger, eager_ledger):
    totals, index = np.zeros((2, 3), np.float32), np.array([7, 9, 1])[::-2]
    expected = eager_ledger(torch.zeros(2, 3), torch.tensor([1, 7]))
    run = latebind.load(ledger)
    torch.testing.assert_close(run(totals, index), expected)
    assert totals.tolist() == [[1] * 3, [7] * 3]
    with pytest.raises(ValueError, match="'totals': expected a tensor that the model can write to"):
        run(totals[::-1], index)
    with pytest.raises(ValueError, match="'index': expected an array of a dtype that PyTorch has"):
        run(totals, np.array(["a", "b"]))


def test_the_library_and_a_package_need_no_more_than_glibc_2_28(mathematics, folder, build_c, tmp_path):
    file = container.read(mathematics)
    blobs = [*(each["data"] for each in file.manifest["code"]), file.manifest["python_host"]]
    for code in [(folder / "runtime/lib/liblatebind.so").read_bytes(), *(bytes(file.blob(x)) for x in blobs)]:
        (tmp_path / "library").write_bytes(code)
        symbols = subprocess.check_output(["nm", "-D", "-u", tmp_path / "library"], text=True)
        needed = re.findall(r"(\S+)@([A-Z]+)_([\d.]+)", symbols)
        assert needed
        assert not [x for x in needed if tuple(map(int, x[2].split("."))) > NEWEST_VERSIONS[x[1]]]
        own_paths = sys.prefix, Path(__file__).parents[2], Path(latebind.__file__).parent, cache.folder()
        assert not [path for path in own_paths if os.fsencode(path) in code]
