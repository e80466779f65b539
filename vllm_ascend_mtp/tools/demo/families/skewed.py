"""The same model with an uneven load: the experts are doubled, and no token chooses the new ones.

Their outputs are very large, so the text is wrong if a token reaches one by mistake.
"""

import re

import torch

from vllm_ascend_mtp.tools.demo.checkpoint import Checkpoint

_OUTPUT_GAIN = 1024
_EXPERT = re.compile(r"(.*\.experts\.)(\d+)(\..*)")


def add_idle_experts(model: Checkpoint) -> None:
    count = model.config["n_routed_experts"]
    model.config |= {"n_routed_experts": 2 * count, "n_group": 2 * model.config["n_group"]}
    for name, tensor in list(model.tensors.items()):
        if found := _EXPERT.fullmatch(name):
            gain = _OUTPUT_GAIN if "down_proj" in name else 1
            model.tensors[f"{found[1]}{int(found[2]) + count}{found[3]}"] = gain * tensor
        elif name.endswith(".gate.weight"):
            model.tensors[name] = torch.cat([tensor, tensor])
        elif name.endswith("e_score_correction_bias"):
            model.tensors[name] = torch.cat([tensor, tensor - 10])
