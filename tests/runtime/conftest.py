from collections.abc import Iterator

import pytest
import torch


@pytest.fixture(autouse=True)
def one_eager_thread() -> Iterator[None]:
    """Eager's idle threads spin, which starves those of the kernels under test."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
