import pytest
import torch

from vllm_ascend_mtp import simulator


@pytest.fixture(scope="session")
def npu():
    simulator.install()
    return torch.device("npu")
