"""vLLM's gated delta-rule layer, on the vendor's operators."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
import torch_npu
from torch import Tensor
from typing_extensions import override
from vllm.config import VllmConfig
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.v1.attention.backend import AttentionBackend
from vllm.v1.kv_cache_interface import KVCacheLayerConfig

from vllm_ascend_mtp.attention.backend import AscendBackend
from vllm_ascend_mtp.attention.fused import join
from vllm_ascend_mtp.config.limits import (
    CHUNKED_WORKSPACE_BYTES,
    CHUNKED_WORKSPACE_BYTES_PER_HEAD,
    COPIED_STATE_BYTES,
)
from vllm_ascend_mtp.config.recurrent import StateShapes
from vllm_ascend_mtp.recurrent.delta_rule import Inputs, convolve, over_prompts, over_rows
from vllm_ascend_mtp.recurrent.layout import StateSpec
from vllm_ascend_mtp.recurrent.plan import RecurrentPlan, Sequences

_UNIT_LENGTH_EPSILON = 1e-6
# Read, in the operator's workspace as fp32, and returned.
_STATE_COPIES = 4


class AscendDeltaRule(QwenGatedDeltaNetAttention):
    @override
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._shapes = StateShapes.of(self.vllm_config)
        # An RMS norm with this gain gives unit length.
        self._unit_gain = torch.full([self.head_k_dim], self.head_k_dim**-0.5)
        self.conv1d.quant_method = None  # Its weight must not be laid out for a matmul.

    def process_weights_after_loading(self, act_dtype: torch.dtype | None = None) -> None:
        """vLLM's loader calls this by name. No base class defines it."""
        self._kernel = self.conv1d.weight.data[:, 0].t().contiguous()
        self._rates, self._bias = -self.A_log.data.exp(), self.dt_bias.data.float()

    @override
    def get_attn_backend(self) -> type[AttentionBackend]:
        return AscendBackend

    @override
    def get_kv_cache_config(self, vllm_config: VllmConfig) -> KVCacheLayerConfig:
        stock = super().get_kv_cache_config(vllm_config)
        spec = StateSpec(stock.spec.block_size, tuple(self._shapes), (torch.bfloat16,) * 2)
        return replace(stock, spec=spec)

    @override
    def bind_kv_cache(self, kv_cache: Tensor) -> None:
        """Nothing is bound, because each pass's plan carries the states."""

    @override
    def forward(self, hidden_states: Tensor) -> Tensor:
        mixed, gate, b, a = self._project(hidden_states)
        if (plans := get_forward_context().attn_metadata) is None:
            self._reserve_workspace(mixed)
            out = gate.new_zeros(gate.shape)
        else:
            plan: RecurrentPlan = plans[self.prefix].recurrent
            given = mixed, b.sigmoid(), F.softplus(a + self._bias) * self._rates
            # The prompts go first, because a prompt's last token continues them in a row.
            forms = (over_prompts, plan.prompts), (over_rows, plan.rows)
            outs = [self._run(form, plan, part, *given) for form, part in forms if part]
            out = join(outs[::-1], len(mixed))
        normed = torch_npu.npu_rms_norm(out, self.norm.weight, self.layer_norm_epsilon)[0]
        return self.out_proj((normed * F.silu(gate)).flatten(1))[0]

    def _project(self, hidden_states: Tensor) -> tuple[Tensor, ...]:
        """The convolution's input, the output's gate, and what beta and the decay come from."""
        qkvz, ba = self.in_proj_qkvz(hidden_states)[0], self.in_proj_ba(hidden_states)[0]
        if self.gqa_interleaved_layout:
            *parts, gate, b, a = self.fix_query_key_value_ordering(qkvz, ba)
            return torch.cat([part.flatten(1) for part in parts], dim=1), gate, b, a
        channels = self._shapes.window[1]
        gate = qkvz[:, channels:].unflatten(1, (-1, self.head_v_dim))
        return qkvz[:, :channels], gate, *ba.chunk(2, dim=1)

    def _run(
        self,
        form: Callable[..., Tensor],
        plan: RecurrentPlan,
        part: Sequences,
        *given: Tensor,
    ) -> Tensor:
        layer, (mixed, beta, g) = plan.layers[self.prefix], (each[part.tokens] for each in given)
        mixed = convolve(mixed, self._kernel, plan.windows, part, layer)
        keys = self.key_dim // self.tp_size
        pair = mixed[:, : 2 * keys].unflatten(1, (2, -1, self.head_k_dim)).transpose(0, 1)
        epsilon = _UNIT_LENGTH_EPSILON / self.head_k_dim
        query, key = torch_npu.npu_rms_norm(pair.contiguous(), self._unit_gain, epsilon)[0]
        value = mixed[:, 2 * keys :].unflatten(1, (-1, self.head_v_dim)).contiguous()
        return form(Inputs(query, key, value, beta, g), plan.states, part, layer)

    def _reserve_workspace(self, mixed: Tensor) -> None:
        """Allocates this layer's peak memory for vLLM's memory profile, which has no states."""
        (heads, *_), (window, _) = self._shapes
        sequences = min(len(mixed), self.vllm_config.scheduler_config.max_num_seqs)
        states = _STATE_COPIES * sequences * math.prod(self._shapes.matrices) * mixed.element_size()
        operator = CHUNKED_WORKSPACE_BYTES + heads * CHUNKED_WORKSPACE_BYTES_PER_HEAD + states
        # The convolution holds its inputs, a copy of them for each tap, and two results.
        size = (window + 4) * mixed.numel() * mixed.element_size() + operator
        mixed.new_empty(max(size, COPIED_STATE_BYTES), dtype=torch.int8)
