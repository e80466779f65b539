"""Trains the hybrid demo's last MLP and output head, and then its drafter's MLP.

Everything before those is fixed, so the stories pass through it only once. The target's MLP sees no
channel that names the current token, and so cannot make up for a wrong recurrent state.
"""

import random
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from tqdm import tqdm, trange

from vllm_ascend_mtp.reference import vocabulary
from vllm_ascend_mtp.reference.hybrid import language
from vllm_ascend_mtp.reference.layers import linear
from vllm_ascend_mtp.tools.demo.hybrid import channels
from vllm_ascend_mtp.tools.demo.hybrid.initial_weights import initialise, vary_gains
from vllm_ascend_mtp.tools.demo.hybrid.model import CONFIG, HybridModel

SEED = 0
STEPS = 1500
BATCH = 256
LEARNING_RATE = 1e-2
# Stories in a batch, and their length. Short ones show the rules for when no earlier line fits.
BATCHES = ((32, 35), (16, 63), (8, 127), (1, 1023), (1, 1023)) * 6
# Far more than bf16 or int8 adds, so that the margins survive both.
GAIN_NOISE, CHANNEL_NOISE = 0.12, 0.04
# Small answers leave the final norm's scale steady, which the drafter relies on.
ANSWER_PENALTY = 2e-3

_TARGET_INPUTS = [
    *(channels.ONE, *channels.NEXT_SLOT[1], *channels.VOICE),
    *(*channels.NEAR_WORD, *channels.FAR_WORD),
]
# The state that the drafter is given is a token older than a marker that changes the voice.
_DRAFTER_INPUTS = [*_TARGET_INPUTS, *channels.LAST_WORD, *channels.SETS_VOICE]


def train(steps: int = STEPS, batches: tuple[tuple[int, int], ...] = BATCHES) -> HybridModel:
    rng = random.Random(SEED)
    stories = [[language.random_story(length, rng) for _ in range(n)] for n, length in batches]
    tokens = [torch.tensor([[vocabulary.BOS, *story] for story in batch]) for batch in stories]
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(SEED)
        model = HybridModel()
        initialise(model)
        body, head = model.target.model, linear(len(channels.ANSWER), vocabulary.SIZE)
        head.weight.data.normal_(std=0.5)

        layer = body.layers[-1]
        states = _before_mlp(layer, lambda ids: body(ids, use_cache=False), tokens)
        labels = _labels(stories, language.TARGET_RULES, first=0)
        _fit(layer.mlp, _TARGET_INPUTS, head, states, labels, steps)
        model.target.lm_head.weight[:, channels.ANSWER] = head.requires_grad_(False).weight

        final = [body.norm(h + layer.mlp(layer.post_attention_layernorm(h))) for h in states]
        layer, start = model.drafter.layers[0], torch.tensor([0])
        pairs = list(zip(tokens, final, strict=True))
        states = _before_mlp(layer, lambda pair: model.drafter(*pair, start, 1), pairs)
        labels = _labels(stories, language.DRAFTER_RULES, first=1)
        _fit(layer.mlp, _DRAFTER_INPUTS, head, states, labels, steps)
        vary_gains(model)
    return model


def _before_mlp(layer: Any, run: Callable[[Any], object], batches: list[Any]) -> list[Tensor]:
    """The residual stream where it enters the layer's MLP."""
    states: list[Tensor] = []
    norm = layer.post_attention_layernorm
    with norm.register_forward_pre_hook(lambda _, given: states.append(given[0])):
        for batch in tqdm(batches, desc="Reading stories", unit="batch"):
            run(batch)
    return states


def _labels(stories: list[list[list[int]]], rules: language.Rules, first: int) -> Tensor:
    """The odds of the token after each story's first `first` tokens, and after every later one."""
    prefixes = (s[:told] for batch in stories for s in batch for told in range(first, len(s) + 1))
    odds = [language.next_token_odds(prefix, rules) for prefix in prefixes]
    table = torch.zeros(len(odds), vocabulary.SIZE)
    for row, each in zip(table.numpy(), odds, strict=True):
        row[list(each)] = list(each.values())
    return table


def _fit(
    mlp: Any, inputs: list[int], head: nn.Linear, states: list[Tensor], labels: Tensor, steps: int
) -> None:
    """Trains only the columns that read `inputs`, and the rows that write the answer."""
    rows = torch.cat([state.flatten(0, 1) for state in states])
    features, power = rows[:, inputs], rows.square().mean(-1, keepdim=True)
    width = CONFIG["intermediate_size"]
    gate, up = linear(len(inputs), width), linear(len(inputs), width)
    down = linear(width, len(channels.ANSWER))
    weights = [part.weight for part in (gate, up, down, head) if part.weight.requires_grad]
    optimizer = torch.optim.Adam(weights, LEARNING_RATE, betas=(0.9, 0.98), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 30, 1 - step / steps)
    )
    with trange(steps, desc="Training", unit="step") as progress:
        for _ in progress:
            chosen = torch.randint(len(rows), (BATCH,))
            x, odds = features[chosen], labels[chosen]
            x = x * (1 + GAIN_NOISE * torch.randn_like(x)) + CHANNEL_NOISE * torch.randn_like(x)
            x = x * power[chosen].rsqrt()
            answer = down(functional.silu(gate(x)) * up(x))
            size = answer.square().sum(-1, keepdim=True)
            logits = head(answer * (power[chosen] + size / channels.HIDDEN).rsqrt())
            loss = functional.kl_div(logits.log_softmax(-1), odds, reduction="batchmean")
            optimizer.zero_grad()
            (loss + ANSWER_PENALTY * size.mean()).backward()
            optimizer.step()
            schedule.step()
            progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
    mlp.gate_proj.weight[:, inputs] = gate.weight.detach()
    mlp.up_proj.weight[:, inputs] = up.weight.detach()
    mlp.down_proj.weight[channels.ANSWER] = down.weight.detach()
