"""Small models of other families, computed from the trained DeepSeek-V3 in seconds."""

from collections.abc import Callable

import torch

from vllm_ascend_mtp.tools.demo.checkpoint import Checkpoint
from vllm_ascend_mtp.tools.demo.families import glm, grouped, skewed, sparse, wide

_STEPS: dict[str, list[Callable[[Checkpoint], None]]] = {
    "deepseek-v3": [],
    "deepseek-v3-wide": [wide.widen],
    "deepseek-v3-skewed": [skewed.add_idle_experts],
    "deepseek-v3.2": [sparse.as_deepseek],
    "deepseek-v3.2-wide": [sparse.as_deepseek, wide.widen],
    "glm-4": [grouped.expand_latents],
    "glm-4-lite": [glm.use_plain_rope, glm.widen_heads],
    "glm-5.2": [glm.use_plain_rope, glm.widen_heads, sparse.as_glm],
    "glm-5.2-wide": [glm.use_plain_rope, glm.widen_heads, sparse.as_glm, wide.widen],
}


@torch.no_grad()
def convert(model: Checkpoint, family: str) -> None:
    """Turns the DeepSeek-V3 demo, in fp32, into one of `family`."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        for step in _STEPS[family]:
            step(model)
