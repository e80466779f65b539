"""The engine runs that are recorded. Each costs a start-up, so each covers as much as it can."""

from dataclasses import dataclass, field
from typing import Any, Literal

_MTP = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 3}}
_SYNTHETIC = {
    "speculative_config": _MTP["speculative_config"]
    | {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 2.5}
}
_TORCHAIR = {
    "additional_config": {"torchair_graph_config": {"enabled": True, "graph_batch_sizes": [2]}}
}


@dataclass(frozen=True)
class Run:
    model: Literal["mla", "gqa", "int8-sparse", "int8-dense", "hybrid"]
    options: dict[str, Any] = field(default_factory=dict)
    """Arguments of `vllm.LLM`."""
    must_launch: tuple[str, ...] = ()
    """Operators whose absence shows that the run no longer covers what it is here for."""
    environment: dict[str, str] = field(default_factory=dict)
    must_log: str = ""
    """The same for a form that launches no operator of its own."""
    profiled: bool = False
    on_request: bool = False
    """Left out unless `--record` names it, to keep `make conformance` short."""


RUNS = {
    "mla": Run("mla", _MTP, ("npu::npu_gather_pa_kv_cache", "aten::sort.stable")),
    "gqa": Run("gqa", must_launch=("npu::npu_scatter_pa_kv_cache",), profiled=True),
    "hybrid": Run(
        "hybrid",
        {**_MTP, "additional_config": {"graph_prefill_tokens": 0}},
        ("npu::npu_recurrent_gated_delta_rule", "npu::npu_chunk_gated_delta_rule"),
    ),
    "exact-dcp-dispatch": Run(
        "mla",
        {
            **_MTP,
            "additional_config": {"lengths": "exact"},
            "prefill_context_parallel_size": 2,
            "decode_context_parallel_size": 2,
            "enable_expert_parallel": True,
        },
        ("npu::npu_moe_distribute_dispatch_v2",),
    ),
    "all-to-all-halves-shards-balance": Run(
        "int8-dense",
        {
            **_MTP,
            "data_parallel_size": 2,
            "enable_expert_parallel": True,
            "enable_dbo": True,
            "dbo_decode_token_threshold": 8,
            "dbo_prefill_token_threshold": 8,
            "enable_eplb": True,
            "eplb_config": {"num_redundant_experts": 2, "window_size": 4},
            "additional_config": {
                "graph_prefill_tokens": 0,
                "absorbed_prefill_tokens": 32,
                "prefill_exchange": "all_to_all",
                "finegrained_tp_config": {
                    f"{part}_tensor_parallel_size": 2 for part in ("lmhead", "oproj")
                },
            },
        },
        ("aten::scatter_add_",),
        {"HCCL_BUFFSIZE": "2"},  # Or half a prompt would be dispatched.
        must_log="runs in two halves",
    ),
    "pipeline-sparse-split-dcp": Run(
        "int8-sparse",
        {
            **_MTP,
            "pipeline_parallel_size": 2,
            "tensor_parallel_size": 2,
            "decode_context_parallel_size": 2,
            "kv_transfer_config": {"kv_connector": "MooncakeConnectorV1", "kv_role": "kv_producer"},
            "additional_config": {"graph_prefill_tokens": 0},
        },
        ("npu::npu_sparse_flash_attention",),
    ),
    "torchair-tp-dcp": Run(
        "mla", {**_MTP, **_TORCHAIR, "tensor_parallel_size": 2, "decode_context_parallel_size": 2}
    ),
    "torchair-dispatch": Run(
        "mla",
        {**_MTP, **_TORCHAIR, "prefill_context_parallel_size": 2, "enable_expert_parallel": True},
        ("npu::npu_moe_distribute_dispatch_v2",),
        on_request=True,
    ),
    "torchair-int8-sparse": Run(
        "int8-sparse",
        {**_SYNTHETIC, **_TORCHAIR},
        ("npu::npu_mla_prolog_v3", "npu::npu_lightning_indexer", "npu::npu_dequant_swiglu_quant"),
    ),
    "torchair-sparse-int8-caches": Run(
        "int8-sparse",
        {
            **_MTP,
            **_TORCHAIR,
            "kv_cache_dtype": "int8",
            "attention_config": {"indexer_kv_dtype": "int8"},
        },
        ("npu::npu_quant_lightning_indexer", "npu::npu_kv_quant_sparse_flash_attention"),
    ),
    "torchair-dense-int8-cache": Run(
        "int8-dense",
        {**_MTP, **_TORCHAIR, "kv_cache_dtype": "int8"},
        ("npu::npu_mla_prolog_v3",),
        on_request=True,
    ),
    "torchair-gqa": Run("gqa", _TORCHAIR),
}
