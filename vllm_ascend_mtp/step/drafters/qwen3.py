"""vLLM's Qwen3, for checkpoints that hold a P-MTP head beside it."""

from collections.abc import Iterable

import torch
from typing_extensions import override
from vllm.model_executor.models import qwen3


class Qwen3ForCausalLM(qwen3.Qwen3ForCausalLM):
    @override
    def load_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> set[str]:
        return super().load_weights(pair for pair in weights if not pair[0].startswith("mtp."))
