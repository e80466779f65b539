"""Copies a step's results to the host."""

from __future__ import annotations

from typing import Any

import torch
from vllm.v1.outputs import LogprobsTensors, ModelRunnerOutput
from vllm.v1.worker.gpu.async_utils import AsyncOutput
from vllm.v1.worker.gpu.sample.output import SamplerOutput

from vllm_ascend_mtp.step.batch import Batch


def start_copy(
    output: ModelRunnerOutput,
    batch: Batch,
    results: torch.Tensor,
    logprobs: LogprobsTensors | None,
    **options: Any,
) -> AsyncOutput:
    """Uses one copy, where vLLM would copy the tokens, their counts and the NaN counts apart."""
    verified = torch.from_numpy(batch.query_lens - 1)
    pending = AsyncOutput(
        output,
        SamplerOutput(results, logprobs, None, None, None),
        num_sampled_tokens=verified,
        check_ep_fault=False,
        pending_aux_output=None,
        num_drafted_tokens_per_req=verified,
        num_verified_tokens_per_req=verified,
        **options,
    )
    arriving = pending.sampled_token_ids
    pending.sampled_token_ids = arriving[:, :-2]
    pending.num_sampled_tokens_np, pending.num_nans = arriving[:, -2], arriving[:, -1]
    return pending
