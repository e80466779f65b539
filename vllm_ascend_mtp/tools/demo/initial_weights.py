"""Starting weights in which attention heads already point at the distances the language needs.

Finding a token 450 positions back takes far more than two minutes of gradient descent, and whether
it happens is luck. So queries and keys are computed and held fixed; training learns the rest.

Channel 0 of the residual stream and of both latents is a constant, which gives every token the
same query and key before rotation. A head's score is then a function of distance alone, and its
query is fitted to make that function peak in the right place. The first position lacks the
constant and scores 0, so a head rests on it while the sequence is shorter than its distance.

Two choices are there only to expose an engine's faults. Heads score the next two positions even
higher than their peak, so a mask that leaks the future derails them. And the output head reads
only channels that MoE blocks write, so no token is right unless the experts are.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from vllm_ascend_mtp.reference.language import LINE_LENGTH, LINES_BACK, Slot
from vllm_ascend_mtp.reference.layers import Attention, FeedForward, Router
from vllm_ascend_mtp.reference.vocabulary import BOS, NAMES
from vllm_ascend_mtp.tools.demo.model import CONFIG, DemoModel

# Large embeddings keep the constant's share steady while the layers' outputs grow.
EMBEDDING_SCALE = 4.0
CONSTANT = 8.0  # after any norm
AIMING_PAIRS = 16  # the fastest of the rope's pairs of channels
# A head needs both halves of its key to outscore the first position, so a fault in either shows.
ROPE_PEAK, NOPE_SCORE = -3.0, 12.0
ELSEWHERE, FUTURE = ROPE_PEAK - 9, ROPE_PEAK + 3
ANSWER_CHANNELS = slice(-64, None)
NAME_CHANNEL, NAME_MARK, NAME_SCORE = 1, 5.0, 6.0

# Distances are from the token before the predicted one.
_PREVIOUS_LINE = LINE_LENGTH - 1
_PREVIOUS_RECEIVER = _PREVIOUS_LINE + Slot.GIVER - Slot.RECEIVER
_SOURCE = {slot: lines * LINE_LENGTH - 1 for slot, lines in LINES_BACK.items()}
HEAD_DISTANCES = (
    (1, _PREVIOUS_LINE, _PREVIOUS_RECEIVER, _SOURCE[Slot.GOODS]),
    # The fourth head looks for names at any distance, which finds the hero of a chat.
    (_SOURCE[Slot.ADJECTIVE], _SOURCE[Slot.VERB], _SOURCE[Slot.PLACE]),
    (_PREVIOUS_LINE, _PREVIOUS_RECEIVER, _SOURCE[Slot.GOODS], _SOURCE[Slot.PLACE]),
)


@torch.no_grad()
def initialise(model: DemoModel) -> None:
    for module in model.modules():
        if isinstance(module, nn.Linear | Router):
            module.weight.normal_(std=0.5 / math.sqrt(module.weight.shape[1]))
        elif isinstance(module, nn.RMSNorm):
            # Uneven gains, so that an engine that skips or swaps a norm gets other numbers.
            module.weight[1:].uniform_(0.7, 1.3)

    embeddings = model.embed_tokens.weight.normal_(std=EMBEDDING_SCALE)
    hidden = embeddings.shape[1]
    embeddings[:, 0] = _constant_before_norm(hidden, EMBEDDING_SCALE)
    embeddings[BOS, 0] = embeddings[:, NAME_CHANNEL] = 0
    embeddings[NAMES, NAME_CHANNEL] = NAME_MARK * EMBEDDING_SCALE

    joiner = model.drafter.eh_proj.weight.mul_(EMBEDDING_SCALE)
    joiner[:, :hidden] = torch.eye(hidden) * EMBEDDING_SCALE
    joiner[0, hidden:] = 0
    joiner[0, 0] *= 1.15  # makes up for the target's state, which dilutes the constant

    layers = [*model.target_layers, model.drafter]
    for layer, distances in zip(layers, HEAD_DISTANCES, strict=True):
        _aim(layer.self_attn, distances)
        layer.self_attn.o_proj.weight *= EMBEDDING_SCALE
    _aim_at_names(model.target_layers[-1].self_attn)
    _answer_through_experts(model)


def _constant_before_norm(width: int, others_rms: float) -> float:
    return CONSTANT * others_rms * math.sqrt(width / (width - CONSTANT**2))


def _aim(attention: Attention, distances: tuple[int, ...]) -> None:
    heads, nope, rope = attention.heads, attention.nope_width, attention.rope_width
    to_key_latent, to_rope_key = attention.kv_a_proj_with_mqa.weight.tensor_split([-rope])
    for to_latent in (attention.q_a_proj.weight, to_key_latent):
        to_latent[:, 0] = to_latent[0] = 0
        to_latent[0, 0] = _constant_before_norm(len(to_latent), others_rms=0.45) / CONSTANT

    frequencies = attention.rope.frequencies
    # The slowest pair barely turns within the context, so it serves as an offset.
    pairs = [*range(AIMING_PAIRS), len(frequencies) - 1]
    key = torch.zeros(len(frequencies), 2)
    key[pairs, 0] = torch.tensor([8.0] * AIMING_PAIRS + [24.0])
    to_rope_key.mul_(0.1)[:, 0] = key.flatten() / CONSTANT

    to_queries = attention.q_b_proj.weight.unflatten(0, (heads, -1))
    to_keys = attention.kv_b_proj.weight.unflatten(0, (heads, -1))
    to_queries[:, nope:] = to_queries[..., 0] = to_keys[..., 0] = 0
    for head, distance in enumerate(distances):
        query = torch.zeros_like(key)
        query[pairs] = _fit_scores(frequencies[pairs], distance) / key[pairs, :1] / attention.scale
        to_queries[head, nope:, 0] = query.flatten() / CONSTANT
        shared = torch.randn(nope)
        shared *= math.sqrt(NOPE_SCORE / attention.scale) / CONSTANT / shared.norm()
        to_queries[head, :nope, 0] = to_keys[head, :nope, 0] = shared

    # Left free, a head whose output is not yet useful learns to rest for good.
    key_rows = torch.zeros(to_keys.shape[:2], dtype=torch.bool)
    key_rows[: len(distances), :nope] = True
    query_rows = torch.ones(to_queries.shape[:2], dtype=torch.bool)
    query_rows[len(distances) :, :nope] = False
    _hold(attention.kv_b_proj.weight, key_rows.flatten())
    _hold(attention.q_b_proj.weight, query_rows.flatten())
    _hold(attention.kv_a_proj_with_mqa.weight, slice(-rope, None))


@torch.enable_grad()
def _fit_scores(frequencies: Tensor, peak_distance: int) -> Tensor:
    """The smallest `[pairs, 2]` query that meets the score limits against a key of ones."""
    distances = torch.arange(-2, CONFIG["max_position_embeddings"])
    waves = torch.view_as_real(torch.exp(-1j * distances[:, None] * frequencies.double()))
    waves = waves.flatten(1)
    peak = waves[distances == peak_distance]
    elsewhere = waves[(distances >= 0) & (distances != peak_distance)]
    # The rope cannot resolve a dip of one position between two peaks.
    future = waves[(distances < 0) & (peak_distance > 1)]
    query = torch.zeros(waves.shape[1], dtype=waves.dtype, requires_grad=True)
    optimizer = torch.optim.LBFGS([query], max_iter=300, line_search_fn="strong_wolfe")

    def misfit() -> Tensor:
        optimizer.zero_grad()
        misses = [
            peak @ query - ROPE_PEAK,
            (elsewhere @ query - ELSEWHERE).relu(),
            (FUTURE - future @ query).relu(),
            # A large query would magnify bf16's rounding of the keys.
            query / 70,
        ]
        loss = torch.cat(misses).square().sum()
        loss.backward()
        return loss

    optimizer.step(misfit)
    return query.detach().float().view(-1, 2)


def _aim_at_names(attention: Attention) -> None:
    """Gives the last head a key that only names have, and a constant query for it."""
    to_key_latent = attention.kv_a_proj_with_mqa.weight
    to_key_latent[NAME_CHANNEL] = 0
    to_key_latent[NAME_CHANNEL, NAME_CHANNEL] = 0.75
    size = math.sqrt(NAME_SCORE / attention.scale)
    attention.q_b_proj.weight.unflatten(0, (attention.heads, -1))[-1, 0, 0] = size / CONSTANT
    to_keys = attention.kv_b_proj.weight.unflatten(0, (attention.heads, -1))
    to_keys[-1, 0, NAME_CHANNEL] = size / NAME_MARK


def _answer_through_experts(model: DemoModel) -> None:
    writers = [model.drafter.eh_proj]
    for layer in (*model.target_layers, model.drafter):
        writers.append(layer.self_attn.o_proj)
        if isinstance(layer.mlp, FeedForward):
            writers.append(layer.mlp.down_proj)
    model.lm_head.weight.normal_(std=0.2)
    cleared: list[tuple[Tensor, Any]] = [(writer.weight, ANSWER_CHANNELS) for writer in writers]
    cleared.append((model.embed_tokens.weight, (..., ANSWER_CHANNELS)))
    cleared.append((model.lm_head.weight, (..., slice(ANSWER_CHANNELS.start))))
    for weight, index in cleared:
        weight[index] = 0
        _hold(weight, index)


def _hold(weight: Tensor, index: Any) -> None:
    """Keeps `weight[index]` as it is through training."""
    trainable = torch.ones_like(weight)
    trainable[index] = 0
    weight.register_hook(lambda gradient: gradient * trainable)
