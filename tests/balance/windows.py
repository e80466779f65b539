"""Windows on a worker's balancer, and faults to plant in it."""

import hashlib

import numpy as np
import torch

from vllm_ascend_mtp.balance import moves
from vllm_ascend_mtp.balance.slots import Slots

_ASSIGN, _MOVE = Slots.assign, moves.move


class BalanceWindows:
    @property
    def _balancer(self):
        return self.model_runner.balancer

    def held_experts(self):
        """`[layer, expert, digest]` for each slot here. It reads the layers' own parameters."""
        rank, found = self._balancer._group.rank_in_group, []
        modules = self.vllm_config.compilation_config.static_forward_context.values()
        for index, layer in enumerate(each for each in modules if hasattr(each, "_experts")):
            stacks = [stack.cpu().view(torch.uint8) for stack in layer._experts.parameters()]
            held = layer.routed_experts.slots.held.reshape(-1, len(stacks[0]))[rank]
            for slot, expert in enumerate(held.tolist()):
                content = b"".join(stack[slot].numpy().tobytes() for stack in stacks)
                found.append([index, expert, hashlib.sha256(content).hexdigest()])
        return found

    @torch.inference_mode()
    def counted(self):
        """Each expert's tokens: all ranks' that have been read, and this one's since."""
        balancer = self._balancer
        unread = torch.cat(list(balancer.tally._counts.values())).cpu().numpy()
        balancer.history.collect()
        since = np.array(list(map(np.bincount, balancer.placement, unread)))
        return balancer.history.total.tokens.tolist(), since.tolist()

    def keep_shuffling(self, steps):
        """From now on every layer gets a random placement, with so many steps between rounds."""
        balancer, random = self._balancer, np.random.default_rng(0)
        experts, slots = balancer.layout[:2]
        balancer._plan = lambda index: random.permutation(
            np.r_[:experts, random.integers(experts // 2, size=slots - experts)]
        )
        balancer._steps_to_go, balancer._eplb.step_interval = 0, int(steps)

    def plant(self, fault):
        def keep_the_table(slots, held):
            slots.held = held

        def skip_scales(stack, *args):
            if stack.dim() > 2:
                _MOVE(stack, *args)

        def run_out_of_memory(stack, *args):
            if stack.dim() == 2 and torch.distributed.get_rank() == 1:
                raise torch.OutOfMemoryError("planted after the first weights have moved")
            _MOVE(stack, *args)

        Slots.assign = keep_the_table if fault == "stale table" else _ASSIGN
        moves.move = {"scales left": skip_scales, "failure": run_out_of_memory}.get(fault, _MOVE)
