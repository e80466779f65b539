"""A DeepSeek or GLM decoder layer in plain torch, with the checkpoints' parameter names.

The layer leaves it to its caller to say which entries a query sees: the target attends causally,
the drafter to its context and its own earlier steps.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

# A `transformers` config, whose fields vary with the model family.
Config = Any


class Entries(NamedTuple):
    """The expanded keys and values, each of shape `[batch, heads, tokens, width]`."""

    keys: Tensor
    values: Tensor


def linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


def norm(config: Config, width: int | None = None) -> nn.RMSNorm:
    return nn.RMSNorm(width or config.hidden_size, eps=config.rms_norm_eps)


class Rope:
    """Rotates pairs of the leading channels, each taken as a complex number.

    A pair is adjacent, or with `in_halves` lies half the rotated width apart. Either way it comes
    out adjacent, which changes no product of a query and a key.
    """

    def __init__(self, config: Config, width: int, in_halves: bool = False) -> None:
        parameters = config.rope_parameters
        self.width, self.in_halves = width, in_halves
        self.frequencies = parameters["rope_theta"] ** -(torch.arange(0, width, 2) / width)
        self.magnitude = self.softmax_gain = 1.0
        if parameters["rope_type"] != "default":
            self.frequencies, self.magnitude = ROPE_INIT_FUNCTIONS[parameters["rope_type"]](config)
            stretch = math.log(parameters["factor"]) * parameters.get("mscale_all_dim", 0)
            self.softmax_gain = (1 + stretch / 10) ** 2

    def __call__(self, x: Tensor, positions: Tensor) -> Tensor:
        turns = self.magnitude * torch.exp(1j * positions[:, None] * self.frequencies)
        turning, still = x.tensor_split([self.width], dim=-1)
        pairs = (
            turning.unflatten(-1, (2, -1)).mT if self.in_halves else turning.unflatten(-1, (-1, 2))
        )
        turned = torch.view_as_real(torch.view_as_complex(pairs.contiguous()) * turns)
        return torch.cat([turned.flatten(-2), still], dim=-1)


class Indexer(nn.Module):
    """Ranks the entries of a sparse layer, whose queries attend only to the best."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        heads, width = config.index_n_heads, config.index_head_dim
        self.top_k = config.index_topk
        in_halves = not getattr(config, "indexer_rope_interleave", False)
        self.rope = Rope(config, config.qk_rope_head_dim, in_halves)
        self.wq_b = linear(config.q_lora_rank, heads * width)
        self.wk = linear(config.hidden_size, width)
        self.k_norm = nn.LayerNorm(width, eps=1e-6)
        self.weights_proj = linear(config.hidden_size, heads)

    def keys(self, x: Tensor, positions: Tensor) -> Tensor:
        """`[batch, 1, tokens, width]`."""
        return self.rope(self.k_norm(self.wk(x)), positions)[:, None]

    def queries(self, latent: Tensor, positions: Tensor) -> Tensor:
        return self.rope(_by_head(self.wq_b(latent), self.wk.out_features), positions)

    def choose(self, x: Tensor, matches: Tensor, unseen: Tensor) -> Tensor:
        """`[batch, 1, queries, entries]`, true for the chosen. `matches` are products by head."""
        scores = (self.weights_proj(x).mT[..., None] * matches.relu()).sum(1, keepdim=True)
        ranks = scores.masked_fill(unseen, -math.inf).argsort(descending=True).argsort()
        return (ranks < self.top_k) & ~unseen


class Attention(nn.Module):
    """Multi-head latent attention."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        hidden, self.heads = config.hidden_size, config.num_attention_heads
        self.nope_width, self.rope_width = config.qk_nope_head_dim, config.qk_rope_head_dim
        key_width = self.nope_width + self.rope_width
        self.rope = Rope(config, self.rope_width)
        self.scale = self.rope.softmax_gain / math.sqrt(key_width)
        self.q_a_proj = linear(hidden, config.q_lora_rank)
        self.q_a_layernorm = norm(config, config.q_lora_rank)
        self.q_b_proj = linear(config.q_lora_rank, self.heads * key_width)
        self.kv_a_proj_with_mqa = linear(hidden, config.kv_lora_rank + self.rope_width)
        self.kv_a_layernorm = norm(config, config.kv_lora_rank)
        self.kv_b_proj = linear(
            config.kv_lora_rank, self.heads * (self.nope_width + config.v_head_dim)
        )
        self.o_proj = linear(self.heads * config.v_head_dim, hidden)
        self.indexer = Indexer(config) if hasattr(config, "index_topk") else None

    def query_latent(self, x: Tensor) -> Tensor:
        return self.q_a_layernorm(self.q_a_proj(x))

    def queries(self, x: Tensor, positions: Tensor) -> Tensor:
        """Already multiplied by the softmax scale."""
        nope, rope = self._split_heads(self.q_b_proj(self.query_latent(x)))
        return torch.cat([nope, self.rope(rope, positions)], dim=-1) * self.scale

    def entries(self, x: Tensor, positions: Tensor) -> Entries:
        latent, rope = self.kv_a_proj_with_mqa(x).tensor_split([-self.rope_width], dim=-1)
        nope, values = self._split_heads(self.kv_b_proj(self.kv_a_layernorm(latent)))
        rope = self.rope(rope, positions)[:, None].expand(-1, self.heads, -1, -1)
        return Entries(torch.cat([nope, rope], dim=-1), values)

    def _split_heads(self, x: Tensor) -> tuple[Tensor, ...]:
        by_head = x.unflatten(-1, (self.heads, -1)).transpose(1, 2)
        return by_head.split([self.nope_width, by_head.shape[-1] - self.nope_width], dim=-1)


class GroupedAttention(nn.Module):
    """GLM-4's grouped-query attention, in which RoPE rotates only part of each head."""

    indexer = None

    def __init__(self, config: Config) -> None:
        super().__init__()
        hidden, self.width, bias = config.hidden_size, config.head_dim, config.attention_bias
        heads, groups = config.num_attention_heads, config.num_key_value_heads
        self.heads_in_group = heads // groups
        turning = int(self.width * config.rope_parameters["partial_rotary_factor"])
        self.rope = Rope(config, turning, in_halves=True)
        self.q_proj = nn.Linear(hidden, heads * self.width, bias)
        self.k_proj = nn.Linear(hidden, groups * self.width, bias)
        self.v_proj = nn.Linear(hidden, groups * self.width, bias)
        self.o_proj = linear(heads * self.width, hidden)
        self.q_norm, self.k_norm = (
            norm(config, self.width) if config.use_qk_norm else nn.Identity() for _ in range(2)
        )

    def queries(self, x: Tensor, positions: Tensor) -> Tensor:
        queries = self.q_norm(_by_head(self.q_proj(x), self.width))
        return self.rope(queries, positions) / math.sqrt(self.width)

    def entries(self, x: Tensor, positions: Tensor) -> Entries:
        keys = self.rope(self.k_norm(_by_head(self.k_proj(x), self.width)), positions)
        values = _by_head(self.v_proj(x), self.width)
        return Entries(*(part.repeat_interleave(self.heads_in_group, 1) for part in (keys, values)))


def _by_head(x: Tensor, width: int) -> Tensor:
    return x.unflatten(-1, (-1, width)).transpose(1, 2)


class FeedForward(nn.Module):
    def __init__(self, hidden: int, width: int) -> None:
        super().__init__()
        self.gate_proj = linear(hidden, width)
        self.up_proj = linear(hidden, width)
        self.down_proj = linear(width, hidden)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(functional.silu(self.gate_proj(x)) * self.up_proj(x))


class Router(nn.Module):
    """`noaux_tc` routing: the bias affects which experts are chosen, but not their weights."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.weight = nn.Parameter(torch.zeros(config.n_routed_experts, config.hidden_size))
        self.e_score_correction_bias = nn.Buffer(torch.zeros(config.n_routed_experts))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        config = self.config
        scores = functional.linear(x, self.weight).sigmoid()
        groups = (scores + self.e_score_correction_bias).unflatten(-1, (config.n_group, -1))
        group_ranks = groups.topk(2).values.sum(-1).argsort(descending=True).argsort()
        eligible = groups.masked_fill(group_ranks[..., None] >= config.topk_group, -math.inf)
        chosen = eligible.flatten(-2).topk(config.num_experts_per_tok).indices
        weights = scores.gather(-1, chosen)
        if config.norm_topk_prob:
            weights = weights / weights.sum(-1, keepdim=True)
        return chosen, weights * config.routed_scaling_factor


class MixtureOfExperts(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        hidden, width = config.hidden_size, config.moe_intermediate_size
        self.gate = Router(config)
        self.experts = nn.ModuleList(
            FeedForward(hidden, width) for _ in range(config.n_routed_experts)
        )
        self.shared_experts = FeedForward(hidden, width * config.n_shared_experts)

    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, -2)
        chosen, weights = self.gate(rows)
        by_expert = chosen.flatten().argsort(stable=True)
        sources = by_expert // chosen.shape[-1]
        loads = chosen.flatten().bincount(minlength=len(self.experts)).tolist()
        shares = rows.index_select(0, sources).split(loads)
        routed = torch.cat([run(share) for run, share in zip(self.experts, shares, strict=True)])
        routed = routed * weights.flatten()[by_expert, None]
        return self.shared_experts(rows).index_add(0, sources, routed).view_as(x)


class DecoderLayer(nn.Module):
    def __init__(self, config: Config, index: int) -> None:
        super().__init__()
        self.input_layernorm = norm(config)
        latent = hasattr(config, "kv_lora_rank")
        self.self_attn: Any = Attention(config) if latent else GroupedAttention(config)
        self.post_attention_layernorm = norm(config)
        self.mlp = (
            FeedForward(config.hidden_size, config.intermediate_size)
            if index < config.first_k_dense_replace
            else MixtureOfExperts(config)
        )

    def entries(self, hidden: Tensor, positions: Tensor) -> Entries:
        return self.self_attn.entries(self.input_layernorm(hidden), positions)

    def transform(
        self, hidden: Tensor, positions: Tensor, attend: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """The layer's output. `attend` maps queries to their mixtures of values."""
        attended = attend(self.self_attn.queries(self.input_layernorm(hidden), positions))
        hidden = hidden + self.self_attn.o_proj(attended.transpose(1, 2).flatten(2))
        return hidden + self.mlp(self.post_attention_layernorm(hidden))
