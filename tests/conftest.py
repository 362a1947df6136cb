import pytest
import torch
from hypothesis import settings

from support import RUNS_IN_EAGER, verifying_every_pass

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=150, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    config.addinivalue_line("filterwarnings", f"error:{RUNS_IN_EAGER}")


def pytest_collection_modifyitems(config, items):
    if not torch.cuda.is_available():
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("gpu")])
        items[:] = [item for item in items if not item.get_closest_marker("gpu")]


@pytest.fixture(autouse=True, scope="session")
def verified_passes():
    with verifying_every_pass():
        yield


@pytest.fixture(autouse=True)
def fresh_start():
    torch.manual_seed(0)
    torch._dynamo.reset()
