"""vLLM's GLM-4 Lite allocates redundant experts, but does not pass `enable_eplb` to its layers."""

from typing import Any

from vllm.config import get_current_vllm_config
from vllm.model_executor.models.glm4_moe_lite import Glm4MoeLite


class BalancedLiteExperts(Glm4MoeLite):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs["enable_eplb"] = get_current_vllm_config().parallel_config.enable_eplb
        super().__init__(*args, **kwargs)
