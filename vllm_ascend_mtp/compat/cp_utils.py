"""Sequence lengths on one rank of a sharded cache."""

from torch import Tensor

from vllm_ascend_mtp.attention.shard import Shard


def prepare_dcp_local_seq_lens(
    dcp_local_seq_lens: Tensor,
    seq_lens: Tensor,
    num_reqs: int,
    dcp_size: int,
    dcp_rank: int,
    cp_interleave: int,
    *,
    num_reqs_padded: int | None = None,
) -> Tensor:
    shard = Shard(dcp_size, dcp_rank, cp_interleave)
    dcp_local_seq_lens[:num_reqs] = shard.count(seq_lens[:num_reqs])
    dcp_local_seq_lens[num_reqs:].zero_()
    return dcp_local_seq_lens[:num_reqs_padded]
