import pytest
import torch


@pytest.fixture(autouse=True)
def _seeded():
    torch.default_generator.manual_seed(0)
