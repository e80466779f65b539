"""Makes vLLM build the sharded layers, so that a rank never loads more than its own shard."""

from __future__ import annotations

from vllm.config import VllmConfig
from vllm.model_executor.custom_op import op_registry_oot

from vllm_ascend_mtp.config.settings import Settings
from vllm_ascend_mtp.sharding.group import make_groups
from vllm_ascend_mtp.sharding.linear import ShardedColumns, ShardedRows
from vllm_ascend_mtp.sharding.vocabulary import (
    ShardedEmbedding,
    ShardedHead,
    ShardedLogitsProcessor,
)

_REPLACEMENTS: dict[str, dict[str, type]] = {
    "lmhead": {"ParallelLMHead": ShardedHead, "LogitsProcessor": ShardedLogitsProcessor},
    "embedding": {"VocabParallelEmbedding": ShardedEmbedding},
    "oproj": {"RowParallelLinear": ShardedRows},
    "mlp": {"RowParallelLinear": ShardedRows, "MergedColumnParallelLinear": ShardedColumns},
}


def shard_layers(config: VllmConfig) -> None:
    if sizes := Settings.of(config).finegrained_tp_config.by_part:
        make_groups(sizes)
    for part in sizes:
        op_registry_oot.update(_REPLACEMENTS[part])
