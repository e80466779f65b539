"""Faults to plant in a worker, to show that the tests would catch them."""

import torch

from vllm_ascend_mtp.attention.shard import Shard
from vllm_ascend_mtp.drafting.mtp import MtpDrafter


def draft_positions_stand_still():
    run_pass = MtpDrafter._pass

    def faulty(self, step, rows, next_tokens, positions, hidden_states):
        return run_pass(self, step, rows, next_tokens, positions - step, hidden_states)

    MtpDrafter._pass = faulty


def cache_slots_swap_with_their_neighbours():
    find_slots = Shard.slots

    def faulty(*args):
        slots = find_slots(*args)
        return torch.where(slots < 0, slots, slots ^ 1)

    Shard.slots = faulty
