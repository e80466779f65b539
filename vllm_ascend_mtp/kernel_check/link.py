"""Sending and receiving between the stages of a pipeline, which has no plain form."""

from __future__ import annotations

import torch
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group

from vllm_ascend_mtp.config.refusals import refuse


def check_link(config: VllmConfig, device: torch.device) -> None:
    """Send test values in the dtypes of hidden states and of sparse attention's indices.

    A failure on any rank stops the whole server.
    """
    stages = get_pp_group()
    for dtype in config.model_config.dtype, torch.int32:
        wanted = torch.arange(1, 2 * config.model_config.get_hidden_size() + 1).to(dtype)
        if not stages.is_first_rank:
            received = stages.recv(wanted.shape, dtype)
            if wrong := int((received.cpu() != wanted).sum()):
                refuse(
                    f"the link between stages failed its start-up test: {wrong} of {len(wanted)} "
                    f"values were corrupted between rank {stages.prev_rank} and rank {stages.rank}",
                    "Run `vllm-ascend-mtp doctor`, and check the links with `hccn_tool`",
                )
        if not stages.is_last_rank:
            stages.send(wanted.to(device))
