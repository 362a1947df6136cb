import pytest
import torch


@pytest.fixture(autouse=True)
def same_data_every_run():
    torch.manual_seed(0)
