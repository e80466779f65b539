import pytest
import torch

from vllm_ascend_mtp.reference.judge import Judge
from vllm_ascend_mtp.tools.demo.checkpoint import write_checkpoint
from vllm_ascend_mtp.tools.demo.model import DemoModel


@pytest.fixture(scope="session")
def judge(demo_model):
    """One that remembers nothing, since these tests plant faults in it."""
    return Judge(demo_model)


@pytest.fixture(scope="session")
def untrained_model(tmp_path_factory):
    """Random weights leave attention diffuse, so every part of the arithmetic shows."""
    torch.manual_seed(0)
    model = DemoModel()
    for name, tensor in model.state_dict().items():
        if name.endswith("norm.weight"):
            tensor.uniform_(0.5, 2)
        elif ".mlp.gate." in name:
            tensor.normal_(std=0.1)
    directory = tmp_path_factory.mktemp("untrained")
    write_checkpoint(model, directory)
    return directory
