import pytest
import torch


@pytest.fixture(scope="session")
def npu():
    return torch.device("npu")
