"""Qwen3.5's published checkpoints hold a vision tower. These classes serve their text models."""

from vllm.model_executor.models import qwen3_5
from vllm.model_executor.models.utils import WeightsMapper

_WITHOUT_THE_TOWER = qwen3_5.Qwen3_5ForCausalLM.hf_to_vllm_mapper | WeightsMapper(
    orig_to_new_prefix={"model.visual.": None}
)


class DenseText(qwen3_5.Qwen3_5ForCausalLM):
    hf_to_vllm_mapper = _WITHOUT_THE_TOWER


class MoeText(qwen3_5.Qwen3_5MoeForCausalLM):
    hf_to_vllm_mapper = _WITHOUT_THE_TOWER
