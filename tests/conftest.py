import math
import zlib
from collections import defaultdict
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from support import RUNS_IN_EAGER, verifying_every_pass, verifying_every_schedule

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=150, database=None)
settings.load_profile("seeded")

TESTS = Path(__file__).parent
# Their harnesses run graphs in eager or in the interpreter, unless a test is chosen to run as C++.
_MAY_RUN_AS_CPP = ("capture", "export", "models", "whole_frame")
# Files and folders that `scripts/test` leaves out, besides the single tests that are marked slow.
_SLOW = """
    backend/test_process.py capture/test_recurrent.py capture/test_sweep.py codegen/test_warnings.py
    distributed export/test_iterators.py fuzz/test_sanitizers.py int8/test_models.py
    mobile/test_applications.py mobile/test_damage.py mobile/test_guide.py models operators/test_opinfo.py
    operators/test_table.py runtime test_benchmarks.py test_installation.py triton/test_programs.py
    triton/test_workloads.py
"""
_AS_CPP = pytest.StashKey[bool]()


def pytest_addoption(parser):
    parser.addoption(
        "--as-cpp",
        type=float,
        default=0.0,
        metavar="SHARE",
        help="run this share of each file of tests that can use the interpreter as C++, and mark them slow",
    )


def pytest_configure(config):
    config.addinivalue_line("filterwarnings", f"error:{RUNS_IN_EAGER}")


def _seeded_part(items, share):
    """The same tests in every run, and at least one of any share above 0."""
    ordered = sorted(items, key=lambda item: zlib.crc32(item.name.encode()))
    return ordered[: math.ceil(share * len(items))]


def _choose_tests_to_run_as_cpp(items, share):
    files = defaultdict(list)
    for item in items:
        if item.path.parent.name in _MAY_RUN_AS_CPP:
            files[item.path].append(item)
    for in_file in files.values():
        for item in _seeded_part(in_file, share):
            item.stash[_AS_CPP] = True
            item.add_marker(pytest.mark.slow)


@pytest.hookimpl(tryfirst=True)  # before `-m` reads the markers
def pytest_collection_modifyitems(config, items):
    if not torch.cuda.is_available():
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("gpu")])
        items[:] = [item for item in items if not item.get_closest_marker("gpu")]
    slow = {TESTS / name for name in _SLOW.split()}
    assert all(path.exists() for path in slow)
    for item in items:
        if item.path in slow or item.path.parent in slow:
            item.add_marker(pytest.mark.slow)
    _choose_tests_to_run_as_cpp(items, config.getoption("--as-cpp"))


@pytest.fixture(autouse=True, scope="session")
def verified_passes():
    with verifying_every_pass(), verifying_every_schedule():
        yield


@pytest.fixture(autouse=True)
def fresh_start(request, monkeypatch):
    torch.manual_seed(0)
    torch._dynamo.reset()
    if request.node.stash.get(_AS_CPP, False):
        monkeypatch.setenv("LATEBIND_TEST_COMPILER", "native")
