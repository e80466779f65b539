import json

import pytest
import torch
from safetensors.torch import load, save

from vllm_ascend_mtp.reference.parser.checkpoint import write_checkpoint
from vllm_ascend_mtp.reference.parser.model import Parser


@pytest.fixture(scope="session")
def oracle():
    """transformers' InternVL, with random weights large enough for each of them to show."""
    torch.manual_seed(0)
    parser = Parser().eval().requires_grad_(False)
    for name, weight in parser.state_dict().items():
        if weight.dim() > 1:
            weight.normal_(std=1.3 * weight[0].numel() ** -0.5)
        else:
            weight.normal_(0 if name.endswith("bias") else 1, 0.1)
        weight.copy_(weight.bfloat16())
    return parser


@pytest.fixture(scope="session")
def internvl(oracle, tmp_path_factory):
    """Its checkpoint, as a plain InternVL's: with no forks and no head."""
    folder = tmp_path_factory.mktemp("internvl")
    write_checkpoint(oracle, folder)
    config = json.loads((folder / "config.json").read_text())
    del config["fork_token_id"], config["child_token_id"]
    (folder / "config.json").write_text(json.dumps(config))
    file = folder / "model.safetensors"
    weights = load(file.read_bytes())
    file.write_bytes(save({name: each for name, each in weights.items() if ".mtp." not in name}))
    return folder
