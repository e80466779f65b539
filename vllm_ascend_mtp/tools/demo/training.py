"""Trains the demo model in fp32, which every CPU runs at full speed.

The stories are random and the labels are the language's exact odds, so the model can only learn
the rules, and learns them from few tokens.
"""

import random
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn
from tqdm import trange

from vllm_ascend_mtp.reference import language, vocabulary
from vllm_ascend_mtp.reference.language import Slot
from vllm_ascend_mtp.reference.layers import Router
from vllm_ascend_mtp.tools.demo.initial_weights import initialise
from vllm_ascend_mtp.tools.demo.model import DemoModel

SEED = 0
STEPS = 240
QUICK_STEPS = 110
WARM_UP_STEPS = 10
LEARNING_RATE = 3e-3
BALANCING_RATE = 1e-3
DRAFT_DEPTH = 3
# The hero is one token of a chat, and the one that a reader checks.
HERO_WEIGHT = 4.0
# Only the end of a long story shows the farthest rule.
PLACE_WEIGHT = 3.0
LONGEST_REQUEST = 40
# A story ends with the last of the places.
STORY_LENGTH = len(vocabulary.PLACES) * language.LINE_LENGTH


class Batch(NamedTuple):
    """Labels are weights over the token that follows each position, all zero within a request."""

    tokens: Tensor
    target_labels: Tensor
    draft_labels: Tensor


def train(steps: int = STEPS) -> DemoModel:
    def losses(model: DemoModel, rng: random.Random) -> Iterator[Tensor]:
        yield _loss(model, _long_story(rng), rng) + _loss(model, _chats(rng), rng) / 2

    return _fit(losses, steps, decay=1.5)


def train_quickly(steps: int = QUICK_STEPS) -> DemoModel:
    """A shorter training for a first try. It sees chats and no long story."""

    def losses(model: DemoModel, rng: random.Random) -> Iterator[Tensor]:
        for batch, weight in (_whole_chats(rng), 1.0), (_chats(rng), 0.5):
            yield weight * _loss(model, batch, rng)

    print("Computing the starting weights.", flush=True)
    return _fit(losses, steps, decay=2)


def _fit(
    losses: Callable[[DemoModel, random.Random], Iterator[Tensor]], steps: int, decay: float
) -> DemoModel:
    """Each step descends the sum of `losses`. The rate falls over the last `steps / decay`."""
    rng = random.Random(SEED)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(SEED)
        model = DemoModel()
        initialise(model)
    for module in model.modules():
        if isinstance(module, Router):
            module.register_forward_hook(_balance_experts)
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE, betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / WARM_UP_STEPS, 1, decay * (1 - step / steps))
    )
    with trange(steps, desc="Training", unit="step") as progress:
        for _ in progress:
            optimizer.zero_grad()
            total = 0.0
            for loss in losses(model, rng):
                loss.backward()
                total += loss.item()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            progress.set_postfix(loss=f"{total:.3f}", refresh=False)
    return model.eval()


def _balance_experts(router: Router, _: object, routing: tuple[Tensor, Tensor]) -> None:
    """DeepSeek's load balancing: nudge the bias against each expert's excess load."""
    if router.training:
        bias = router.e_score_correction_bias
        loads = routing[0].flatten().bincount(minlength=len(bias)).float()
        bias.sub_(BALANCING_RATE * (loads - loads.mean()).sign())


def _long_story(rng: random.Random) -> Batch:
    story = language.random_story(rng.randint(600, 900), rng)
    return _batch([([vocabulary.BOS], vocabulary.NAMES[0], story)])


def _chats(rng: random.Random) -> Batch:
    length = rng.choice((24, 32, 32, 64))
    requests = [
        language.random_request(rng.randint(4, length - 6), rng) for _ in range(256 // length)
    ]
    return _batch(
        [(ids, hero, language.random_story(length - len(ids), rng)) for ids, hero in requests]
    )


def _whole_chats(rng: random.Random) -> Batch:
    length = rng.randint(4, LONGEST_REQUEST)
    requests = [language.random_request(length, rng) for _ in range(2)]
    return _batch([(*each, language.random_story(STORY_LENGTH, rng)) for each in requests])


def _batch(samples: list[tuple[list[int], int, list[int]]]) -> Batch:
    """From (opening, hero, story) triples of one total length."""
    tokens = torch.tensor([opening + story for opening, _, story in samples])

    def labels(lines_back: Mapping[Slot, int], hero_weight: float) -> Tensor:
        table = torch.zeros(*tokens.shape, vocabulary.SIZE)
        for rows, (opening, hero, story) in zip(table.numpy(), samples, strict=True):
            for told, row in enumerate(rows[len(opening) - 1 :]):
                weight = hero_weight if told == Slot.GIVER else 1
                line, slot = divmod(told, language.LINE_LENGTH)
                if slot == Slot.PLACE and line >= lines_back[Slot.PLACE]:
                    weight = PLACE_WEIGHT
                for token, odds in language.next_token_odds(story[:told], hero, lines_back).items():
                    row[token] = odds * weight
        return table

    # No head of the drafter looks for the hero, so it is not asked to.
    return Batch(
        tokens, labels(language.LINES_BACK, HERO_WEIGHT), labels(language.DRAFTER_LINES_BACK, 0)
    )


def _loss(model: DemoModel, batch: Batch, rng: random.Random) -> Tensor:
    states = model(batch.tokens)
    last_start = batch.tokens.shape[1] - DRAFT_DEPTH - 1
    # Rounds that tile the sequence draft each token once.
    starts = torch.arange(rng.randrange(DRAFT_DEPTH), last_start + 1, DRAFT_DEPTH)
    draft_logits = model.drafter(batch.tokens, states, starts, DRAFT_DEPTH, teacher_forced=True)
    draft_labels = batch.draft_labels[:, starts[:, None] + 1 + torch.arange(DRAFT_DEPTH)]
    target_loss = _divergence(model.lm_head(states), batch.target_labels)
    return target_loss + _divergence(draft_logits, draft_labels)


def _divergence(logits: Tensor, labels: Tensor) -> Tensor:
    """Cross-entropy above the language's own, so that a perfect model scores 0."""
    odds = nn.functional.normalize(labels, p=1, dim=-1)
    return (labels.xlogy(odds) - labels * logits.log_softmax(-1)).sum(-1).mean()
