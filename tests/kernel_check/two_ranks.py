"""One of two ranks with experts and tokens of their own. Prints how each check ended."""

import json
import os
import sys
from contextlib import ExitStack
from datetime import timedelta
from unittest.mock import patch

import torch
import torch_npu
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.worker.gpu_worker import init_worker_distributed_environment

from tests.kernel_check.faults import (
    COMBINE,
    DISPATCH,
    faulty,
    other_ranks_rows_count,
    refusal,
    wrong_answer,
)
from vllm_ascend_mtp.config.forms import withdrawn
from vllm_ascend_mtp.kernel_check import verdict


def drops_the_shared_expert(arguments, options):
    options.pop("shared_expert_x", None)


FAULTS = {
    # First, while no group is open that one rank could wait to open with the other.
    "refused norm": ("npu_rms_norm", refusal, (1,)),
    "none": (DISPATCH, refusal, ()),
    "wrong dispatch": (DISPATCH, wrong_answer, (1,)),
    "wrong combine": (COMBINE, wrong_answer, (1,)),
    "no shared expert": (COMBINE, drops_the_shared_expert, (0,)),
    "refused dispatch": (DISPATCH, refusal, (0, 1)),
    "refused combine": (COMBINE, refusal, (0, 1)),
    "refused gating": ("npu_moe_gating_top_k", refusal, (1,)),
    "stale rows": ("npu_moe_finalize_routing", other_ranks_rows_count, (0,)),
    "lone refusal": (DISPATCH, refusal, (1,)),
}


def outcome(config, rank, fault):
    name, how, ranks = FAULTS[fault]
    withdrawn.clear()
    with ExitStack() as stack:
        if rank in ranks:
            stack.enter_context(patch.object(torch_npu, name, faulty(name, how)))
        if fault == "lone refusal":
            stack.enter_context(patch.object(verdict, "PATIENCE", timedelta(seconds=1)))
        try:
            verdict.check_kernels(config, torch.device("npu", rank))
        except ValueError as stop:
            return str(stop)
    return withdrawn


def main(model, store, rank):
    layout = {"prefill_context_parallel_size": 2, "enable_expert_parallel": True}
    arguments = EngineArgs(model, skip_tokenizer_init=True, load_format="dummy", **layout)
    config = arguments.create_engine_config()
    torch.compiler.set_stance("force_eager")
    torch_npu.npu.set_device(rank)
    with set_current_vllm_config(config):
        init_worker_distributed_environment(config, rank, f"file://{store}", rank, "hccl")
    for fault in FAULTS:
        print("OUTCOME", json.dumps([fault, outcome(config, rank, fault)]), flush=True)
    os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
