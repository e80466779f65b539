"""Faults to plant in a worker, to show that the tests would catch them."""

import itertools
from unittest import mock

import torch
from vllm.model_executor.models import deepseek_mtp

from vllm_ascend_mtp.attention.shard import Shard
from vllm_ascend_mtp.config.forms import Form, withdrawn
from vllm_ascend_mtp.graphs.acl import AclGraphs
from vllm_ascend_mtp.moe import experts, gather, shared_expert
from vllm_ascend_mtp.simulator.operators import workspace
from vllm_ascend_mtp.step import buffers
from vllm_ascend_mtp.step.drafters.mtp import MtpDrafter
from vllm_ascend_mtp.step.forward import Forward
from vllm_ascend_mtp.worker import warmup
from vllm_ascend_mtp.worker.runner import AscendRunner


def draft_positions_stand_still():
    draft, plan = MtpDrafter.draft, Forward.plan

    def faulty(drafter, *args):
        passes = itertools.count()

        def rewound(forward, inputs, lengths, positions, written):
            if ahead := next(passes):
                positions -= ahead  # In place, so that the pass gets them too.
            return plan(forward, inputs, lengths, positions, written)

        with mock.patch.object(Forward, "plan", rewound):
            draft(drafter, *args)

    MtpDrafter.draft = faulty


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
    warmup.warm_up_logits = lambda pipeline: None


def no_fused_quantization():
    """No fault: the plain path, for the fused one to be compared with."""
    experts.can_fuse_swiglu = shared_expert.can_fuse_swiglu = lambda width: False
    withdrawn[Form.NORM_TO_INT8] = "by a test"


def attention_needs_no_workspace():
    """No fault: its constant size would hide what grows with the load."""
    workspace._eager_bytes = lambda *args, **options: 0
    workspace._SMALLEST_UNTOUCHED = 0


def gather_in_short_runs():
    """No fault: what only a long prompt on many ranks would reach."""
    gather.MOST_GATHERED_TOKENS = 100


def uploads_share_one_pinned_buffer():
    staging = {}

    def upload(host, out):
        if out.dtype not in staging:
            staging[out.dtype] = torch.empty(1 << 16, dtype=out.dtype, pin_memory=True)
        pinned = staging[out.dtype][: out.numel()].view(out.shape)
        out.copy_(pinned.copy_(host), non_blocking=True)

    buffers.async_tensor_h2d = upload


def updates_do_not_wait_for_the_last_replay():
    build = AclGraphs.__init__

    def faulty(graphs, *args, **kwargs):
        build(graphs, *args, **kwargs)
        graphs._update_stream.wait_stream = lambda stream: None

    AclGraphs.__init__ = faulty


def tokens_are_copied_out_without_a_wait():
    build = AscendRunner.__init__

    def faulty(runner, *args):
        build(runner, *args)
        stream = runner.output_copy_stream = torch.npu.Stream()
        wait, steps = stream.wait_stream, itertools.count()
        # Only in mid-answer, because a first step's stale count of 0 would stall the request.
        stream.wait_stream = lambda main: wait(main) if next(steps) not in range(20, 40) else None

    AscendRunner.__init__ = faulty
