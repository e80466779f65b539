"""A shorter training of the demo model, for a first try. It sees chats and no long story.

The tests' cached model is keyed by a hash of `training.py`, so this recipe is in a separate file.
"""

import random

import torch
from torch import nn
from tqdm import trange

from vllm_ascend_mtp.reference import language, vocabulary
from vllm_ascend_mtp.reference.layers import Router
from vllm_ascend_mtp.tools.demo import training
from vllm_ascend_mtp.tools.demo.initial_weights import initialise
from vllm_ascend_mtp.tools.demo.model import DemoModel

STEPS = 110
LONGEST_REQUEST = 40
# A story ends with the last of the places.
STORY_LENGTH = len(vocabulary.PLACES) * language.LINE_LENGTH


def train(steps: int = STEPS) -> DemoModel:
    rng = random.Random(training.SEED)
    print("Computing the starting weights.", flush=True)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(training.SEED)
        model = DemoModel()
        initialise(model)
    for module in model.modules():
        if isinstance(module, Router):
            module.register_forward_hook(training._balance_experts)
    optimizer = torch.optim.Adam(
        model.parameters(), training.LEARNING_RATE, betas=(0.9, 0.95), fused=True
    )
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / training.WARM_UP_STEPS, 1, 2 * (1 - step / steps))
    )
    for _ in trange(steps, desc="Training", unit="step"):
        optimizer.zero_grad()
        for batch, weight in (_whole_chats(rng), 1.0), (training._chats(rng), 0.5):
            (weight * training._loss(model, batch, rng)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
    return model.eval()


def _whole_chats(rng: random.Random) -> training.Batch:
    length = rng.randint(4, LONGEST_REQUEST)
    requests = [language.random_request(length, rng) for _ in range(2)]
    return training._batch([(*each, language.random_story(STORY_LENGTH, rng)) for each in requests])
