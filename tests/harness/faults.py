"""Faults to plant in a worker, to show that the tests would catch them."""

import torch
from vllm.model_executor.models import deepseek_mtp

from vllm_ascend_mtp.attention.shard import Shard
from vllm_ascend_mtp.decoding.step import DecodeStep
from vllm_ascend_mtp.drafting.mtp import MtpDrafter
from vllm_ascend_mtp.worker import warmup


def draft_positions_stand_still():
    MtpDrafter._positions = lambda drafter, accepted, step: accepted


def cache_slots_swap_with_their_neighbours():
    find_slots = Shard.slots

    def faulty(*args):
        slots = find_slots(*args)
        return torch.where(slots < 0, slots, slots ^ 1)

    Shard.slots = faulty


def drafter_keeps_its_own_tokens_only():
    """In place of vLLM's all-gather, something of the right shape, so that the fault is silent."""
    deepseek_mtp.tensor_model_parallel_all_gather = lambda own, dim: torch.cat([own, own], dim)


def no_logits_warm_up():
    warmup.warm_up_logits = lambda runner: None
    DecodeStep.profile = lambda step: None
    DecodeStep.warm_up = lambda step, *args, **kwargs: None
