"""The decoder layer of DeepSeek and GLM-5, in parts that micro-batches can interleave."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from typing_extensions import override
from vllm.distributed import get_tp_group
from vllm.model_executor.models.deepseek_v2 import DeepseekV2DecoderLayer

from vllm_ascend_mtp.config.forms import Form, withdrawn
from vllm_ascend_mtp.moe.all_to_all import Stages


class States(NamedTuple):
    hidden: Tensor
    residual: Tensor | None = None
    is_scattered: bool = False
    """Under sequence parallelism, each TP rank holds a share of the tokens."""
    quantized: tuple[Tensor, Tensor] | None = None
    """Int8 rows and their scales, which attention then reads in place of `hidden`."""


class AscendDecoderLayer(DeepseekV2DecoderLayer):
    @override
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._zeros = torch.zeros(get_tp_group().world_size - 1, self.hidden_size)

    @override
    def forward(
        self,
        positions: Tensor,
        hidden_states: Tensor,
        residual: Tensor | None,
        llama_4_scaling: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        if not hasattr(self.self_attn, "mla_attn") or llama_4_scaling is not None:
            return super().forward(positions, hidden_states, residual, llama_4_scaling)
        states = States(hidden_states, residual, len(hidden_states) != len(positions))
        states = self.before_attention(states, len(positions))
        return self.after_attention(self.attend(states, positions))[:2]

    def before_attention(self, states: States, tokens: int) -> States:
        """Returns the normalized states of all tokens. A scattered residual stays scattered."""
        if states.residual is None:
            return States(self.input_layernorm(states.hidden), states.hidden)
        # Scattered rows and their scales would take two gathers.
        needs_float = states.is_scattered or self.self_attn.mla_attn.needs_float
        if not needs_float and Form.NORM_TO_INT8 not in withdrawn:
            rows, scales, residual = self.input_layernorm.to_int8(states.hidden, states.residual)
            return States(residual, residual, quantized=(rows, scales))
        normed, residual = self.input_layernorm(states.hidden, states.residual)
        if states.is_scattered:
            normed = gathered(normed, tokens)
        return States(normed, residual, states.is_scattered)

    def attend(self, states: States, positions: Tensor) -> States:
        """Without DCP, this part has no collective."""
        heads = self.self_attn.mla_attn(
            positions, states.hidden, skip_o_proj=True, quantized=states.quantized
        )
        return States(heads, states.residual, states.is_scattered)

    def after_attention(self, states: States) -> States:
        states = self._before_mlp(states)
        options = {"already_sequence_parallel": True} if states.is_scattered else {}
        return states._replace(hidden=self.mlp(states.hidden, **options))

    def after_attention_in_stages(self, states: States) -> Stages[States]:
        if not hasattr(self.mlp, "experts"):
            return self.after_attention(states)
        states = self._before_mlp(states)
        return states._replace(hidden=(yield from self.mlp.experts.in_stages(states.hidden)))

    def _before_mlp(self, states: States) -> States:
        hidden, residual = self.self_attn.o_proj(states.hidden)[0], states.residual
        if not self.use_sequence_parallel_moe:
            return States(*self.post_attention_layernorm(hidden, residual))
        assert residual is not None
        ranks = get_tp_group()
        hidden = ranks.reduce_scatter(self._in_equal_shares(hidden), dim=0)
        if not states.is_scattered:
            residual = self._in_equal_shares(residual).chunk(ranks.world_size)[ranks.rank_in_group]
        normed, residual = self.post_attention_layernorm(hidden, residual)
        return States(normed, residual, True)

    def _in_equal_shares(self, tokens: Tensor) -> Tensor:
        """Pads with `cat`, because CANN's pad takes two kernels and six times as long."""
        missing = -len(tokens) % get_tp_group().world_size
        return torch.cat([tokens, self._zeros[:missing]]) if missing else tokens


def gathered(share: Tensor, tokens: int) -> Tensor:
    return get_tp_group().all_gather(share, dim=0)[:tokens]
