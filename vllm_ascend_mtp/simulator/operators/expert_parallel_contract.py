"""The limits that MoE dispatch and combine share, which differ by chip and algorithm."""

import os
from dataclasses import dataclass

import torch
from torch import Tensor

from vllm_ascend_mtp.simulator.hccl.buffers import environment_mb
from vllm_ascend_mtp.simulator.operators.contract import INT32, Contract, align

SOURCE = (
    "ops-transformer, mc2/moe_distribute_dispatch_v2/op_host/op_tiling, "
    "and torch_npu-npu_moe_distribute_dispatch_v2.md"
)
_MB = 1 << 20
_RANKS_IN_A_NODE = 8
_A3_CHIPS = "Ascend910_93"


@dataclass
class ExpertExchange:
    """The arguments common to dispatch and combine. Constructing it checks them."""

    check: Contract
    expert_ids: Tensor
    x_active_mask: Tensor | None
    group_ep: str
    ep_world_size: int
    ep_rank_id: int
    moe_expert_num: int
    global_bs: int
    comm_alg: str
    hidden: int

    def __post_init__(self) -> None:
        check, ranks = self.check, self.ep_world_size
        check.tensor("expert_ids", self.expert_ids, INT32, (None, None), nonempty=True)
        self.tokens, self.choices = self.expert_ids.shape
        self.on_a3 = torch.get_device_module("npu").get_device_name().startswith(_A3_CHIPS)
        self.hierarchical = self._choose_algorithm() == "hierarchy"
        self._check_group()
        check.between("k", self.choices, 1, min(16, self.moe_expert_num))
        check.require(
            self.global_bs == 0
            or (self.global_bs % ranks == 0 and self.global_bs >= self.tokens * ranks),
            "global_bs must be 0 or {} times the most tokens on a rank (here {}), got {}",
            ranks,
            self.tokens,
            self.global_bs,
        )
        self.most_tokens = self.global_bs // ranks or self.tokens
        self.local_experts = self.moe_expert_num // ranks
        # The most rows that can arrive on one rank.
        self.capacity = self.most_tokens * ranks * min(self.local_experts, self.choices)
        self._check_sizes()
        self._check_buffer()
        if self.x_active_mask is not None:
            check.require(not self.hierarchical, "the hierarchy algorithm takes no x_active_mask")
            shape = self.expert_ids.shape[: 2 if self.x_active_mask.dim() > 1 else 1]
            check.tensor("x_active_mask", self.x_active_mask, (torch.bool,), shape)

    def _choose_algorithm(self) -> str:
        if self.on_a3:
            self.check.simulated("comm_alg on A3", self.comm_alg, ("", "fullmesh_v1"))
            return "fullmesh"
        self.check.one_of("comm_alg on A2", self.comm_alg, ("", "fullmesh", "hierarchy"))
        links = (os.getenv("HCCL_INTRA_PCIE_ENABLE"), os.getenv("HCCL_INTRA_ROCE_ENABLE"))
        # The tiling reads the environment only for more than one node.
        layered = links == ("1", "0") and self.ep_world_size > _RANKS_IN_A_NODE
        return self.comm_alg or ("hierarchy" if layered else "fullmesh")

    def _check_group(self) -> None:
        check, ranks = self.check, self.ep_world_size
        check.between("the length of group_ep", len(self.group_ep), 1, 127)
        if self.on_a3:
            check.between("ep_world_size on A3", ranks, 2, 768)
        elif self.hierarchical:
            check.one_of("ep_world_size for hierarchy", ranks, (16, 32, 64))
        else:
            check.one_of("ep_world_size on A2", ranks, (*range(2, 9), 16, 32, 64, 128, 256))
        check.between("ep_rank_id", self.ep_rank_id, 0, ranks - 1)
        check.between("moe_expert_num", self.moe_expert_num, 1, 512 if self.hierarchical else 1024)
        check.require(
            self.moe_expert_num % ranks == 0,
            "the {} ranks must divide moe_expert_num, got {}",
            ranks,
            self.moe_expert_num,
        )

    def _check_sizes(self) -> None:
        check = self.check
        token_limit = 512 if self.on_a3 or self.hierarchical else 256
        check.between("tokens per rank", self.most_tokens, 1, token_limit)
        if self.on_a3:
            check.between("the hidden size on A3", self.hidden, 1024, 8192)
            return
        check.between("the hidden size on A2", self.hidden, 1, 10240 if self.hierarchical else 7168)
        check.require(
            self.hidden % 32 == 0, "the hidden size must be a multiple of 32, got {}", self.hidden
        )

    def _check_buffer(self) -> None:
        """A2's tiling only warns of a buffer that is too small, and the kernel then overruns it."""
        tokens, ranks, row = self.most_tokens, self.ep_world_size, 2 * self.hidden
        if self.on_a3:
            arriving = self.local_experts * tokens * ranks * align(align(row, 32) + 64, 512)
            needed = 2 * (arriving + (self.choices + 1) * tokens * align(row, 512))
            needed += 1024 * ranks  # Reserved after CANN 9.1.0 (moe_distribute_check_win_size.h).
        elif self.hierarchical:
            per_expert = align(tokens * (row + 16 * align(self.choices, 8)), 512)
            needed = (self.moe_expert_num + ranks // 4) * per_expert + 8 * _MB
        else:
            needed = 2 * (self.capacity * row + 2 * _MB)
        megabytes = environment_mb()
        self.check.require(
            megabytes * _MB >= needed,
            "HCCL_BUFFSIZE must be at least {} (MB), got {}",
            (needed + _MB - 1) // _MB,
            megabytes,
        )
