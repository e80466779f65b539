"""How tokens reach experts on other ranks: when they can be dispatched, and in what buffer."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

import torch
from vllm.distributed import get_ep_group
from vllm.utils.math_utils import cdiv, round_up

from vllm_ascend_mtp.config.model_traits import (
    expert_slots,
    ranks_of_a_stage,
    splits_tokens_for_experts,
)
from vllm_ascend_mtp.config.refusals import refuse
from vllm_ascend_mtp.config.settings import Settings
from vllm_ascend_mtp.graphs.sizes import largest_graph_tokens

if TYPE_CHECKING:
    from vllm.config import VllmConfig

MEGABYTE = 1 << 20
DEFAULT_BUFFER_MB = 200
ROOM_FOR_SKEW = 1.5
"""A rank's workspace holds this many times an even load. A larger load goes in parts."""
_ALL_TO_ALL_START = 12e6
"""The cost of counting and of the host wait, as the number of values gathered in the same time."""


def is_a3(chip: str) -> bool:
    return chip.startswith("Ascend910_93")


@dataclass(frozen=True)
class Dispatch:
    """The limits of the fused dispatch and combine operators. They are the same on all ranks."""

    chip: str
    ranks: int
    experts: int
    top_k: int
    hidden: int
    graph_tokens: int
    """A rank's share of the largest graph."""
    chosen_algorithm: str = ""

    @classmethod
    def of(cls, config: VllmConfig, chip: str) -> Dispatch | None:
        """None unless every rank has its own experts and its own tokens."""
        model, parallel = config.model_config, config.parallel_config
        ranks, shares = ranks_of_a_stage(config), parallel.tensor_parallel_size
        tokens_differ = ranks > 1 and (shares == 1 or splits_tokens_for_experts(config))
        if not (parallel.enable_expert_parallel and tokens_differ):
            return None
        sizes = expert_slots(config), model.get_num_experts_per_tok(), model.get_hidden_size()
        tokens = cdiv(largest_graph_tokens(config), shares)
        dispatch = cls(chip, ranks, *sizes, tokens, Settings.of(config).mc2_comm_alg)
        if dispatch.chosen_algorithm == "hierarchy" != dispatch.algorithm:
            refuse(
                "hierarchical dispatch needs an A2 with 16, 32 or 64 ranks, "
                "and at most 512 experts",
                "Remove mc2_comm_alg and enable_mc2_hierarchy_comm",
            )
        return dispatch

    @property
    def algorithm(self) -> str:
        """On A2 it is always explicit, or HCCL could pick one that the buffer was not sized for."""
        if is_a3(self.chip):
            return ""
        links = os.environ.get("HCCL_INTRA_PCIE_ENABLE"), os.environ.get("HCCL_INTRA_ROCE_ENABLE")
        asked = self.chosen_algorithm or ("hierarchy" if links == ("1", "0") else "fullmesh")
        layered = asked == "hierarchy" and self.ranks in (16, 32, 64) and self.experts <= 512
        return "hierarchy" if layered else "fullmesh"

    def buffer_mb(self, tokens: int) -> int:
        local, row = self.experts // self.ranks, 2 * self.hidden
        if is_a3(self.chip):
            sent = local * self.ranks * round_up(round_up(row, 32) + 64, 512)
            size = 2 * tokens * (sent + (self.top_k + 1) * round_up(row, 512)) + 1024 * self.ranks
        elif self.algorithm == "hierarchy":
            per_expert = round_up(tokens * (row + 16 * round_up(self.top_k, 8)), 512)
            size = (self.experts + self.ranks // 4) * per_expert + 8 * MEGABYTE
        else:
            size = 2 * tokens * self.ranks * min(local, self.top_k) * row + 4 * MEGABYTE
        return cdiv(size, MEGABYTE)

    def operator_limit(self) -> tuple[int, str]:
        """The most tokens per rank that the operator takes with any buffer, and the reason."""
        if is_a3(self.chip):
            tokens, ranks, widths = 512, self.ranks <= 768, range(1024, 8193)
        elif self.algorithm == "hierarchy":
            tokens, ranks, widths = 512, True, range(32, 10241, 32)
        else:
            ranks = self.ranks <= 8 or self.ranks in (16, 32, 64, 128, 256)
            tokens, widths = 256, range(32, 7169, 32)
        if not ranks or self.experts % self.ranks or self.experts > 1024 or self.top_k > 16:
            choice = f"{self.top_k} of {self.experts} experts on {self.ranks} ranks"
            return 0, f"this chip does not dispatch to {choice}"
        if self.hidden not in widths:
            return 0, f"this chip does not dispatch a hidden size of {self.hidden}"
        return tokens, f"this chip dispatches at most {tokens} tokens per rank"

    def limit(self) -> tuple[int, str]:
        """The most tokens per rank that fit the configured HCCL buffer, and the reason."""
        most, reason = self.operator_limit()
        given = int(os.environ.get("HCCL_BUFFSIZE", DEFAULT_BUFFER_MB))
        fitting = sum(self.buffer_mb(tokens) <= given for tokens in range(1, most + 1))
        if fitting < most:
            needed = self.buffer_mb(min(self.graph_tokens, most))
            reason = f"HCCL_BUFFSIZE is {given}, and the largest graph needs {needed} MB"
        return fitting, reason

    def most_gathered(self) -> float:
        """The most tokens per rank for which the clock finds gathering as fast as an all-to-all.

        Gathering sends a token to every rank, and an all-to-all only to its experts' ranks. But an
        all-to-all is slower per row, especially between A2 nodes, and sorts each row twice.
        """
        spared = self.ranks - self.top_k * (1.6 if is_a3(self.chip) else 4.3)
        return _ALL_TO_ALL_START / (spared * self.hidden) if spared > 0 else math.inf


@cache
def dispatch_group_name() -> str:
    """Dispatch and combine need a communicator that no other collective uses.

    It takes no options, because on A2 only HCCL_BUFFSIZE may size its buffer.
    """
    experts = get_ep_group()
    group: Any = experts.make_sibling_device_group()  # Each stage of a pipeline gets its own.
    return group._get_backend(torch.device("npu")).get_hccl_comm_name(experts.rank_in_group)
