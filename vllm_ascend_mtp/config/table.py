"""What the plugin does with each vllm-ascend or CUDA setting. docs/migration.md is built from it.

A setting for a feature that the plugin lacks is ignored if it only tunes speed and has no public
operator, and is refused otherwise. A setting that is turned off is neither ignored nor refused.
"""

from typing import Annotated

from pydantic import Field, PositiveInt

from vllm_ascend_mtp.config import sharding
from vllm_ascend_mtp.config.outcomes import Kind, Place, Rule, built_in, honoured, ignored, refused

GROUPS = "ascend_compilation_config", "ascend_fusion_config", "scheduler_config"
PREFILL_INTERVAL = 4

_SWITCH = Kind(bool, "Use true or false")
_COUNT = Kind(PositiveInt, "Use a whole number, 1 or more")
_TILING = Kind(Annotated[int, Field(ge=0, le=2)], "Use 0, 1 or 2")


def _as(key: str, kind: Kind | None = None) -> Rule:
    return honoured(f"Same as {key}", becomes=key, kind=kind)


def _lacking(feature: str) -> Rule:
    return refused(f"The plugin has no {feature}. Remove it")


def _each(rule: Rule, *names: str) -> dict[str, Rule]:
    return dict.fromkeys(names, rule)


_UNMEASURED = "We know of no measurement of what that costs"
_CUDA_KERNEL = ignored("It chooses a GPU kernel, and the plugin runs Ascend's own operators")
_CACHE_LAYOUT = ignored(
    "The cache keeps the plain ND layout",
    "By vllm-ascend's measurement that costs 5% of attention's time",
)
_FUSED_MC2 = ignored(
    "Dispatch, the experts and combine run as separate operators, since torch-npu has no fused one",
    _UNMEASURED,
)
_IN_ORDER = ignored(
    "vLLM's scheduler admits requests in the order of --scheduling-policy",
    "A short request may wait behind a long one",
)
_NO_COMPILER = ignored(
    "ACL graphs replay CANN's own kernels, so no kernel is compiled", _UNMEASURED
)
_NO_SWITCH = built_in("The keys of eplb_config take effect without it")
_ONE_POLICY = ignored("vLLM's own policy places the experts", _UNMEASURED)
_ONE_STREAM = ignored(
    "A torchair graph runs on one stream",
    "The work is not overlapped, whereas ACL graphs overlap the shared expert",
)
_OTHER_MODELS = ignored("It is for models or chips that the plugin does not serve")
_OWN_KERNEL = ignored("It chooses among vllm-ascend's own kernels", _UNMEASURED)
_UNTIMED = ignored(
    "vLLM sizes pipeline chunks by the number of waiting tokens, and does not profile them",
    "A long prompt's later chunks take longer than its first, and a stage may wait for them",
)

TABLE: dict[Place, dict[str, Rule]] = {
    Place.ADDITIONAL: {
        **_each(honoured("Its keys are read as top-level keys"), *GROUPS),
        "enable_balance_scheduling": honoured(
            f"Gathers the DP ranks' prefills into the same steps, as --prefill-schedule-interval "
            f"{PREFILL_INTERVAL} does, unless you give that flag. It needs DP, and a server that "
            "both prefills and decodes",
            kind=_SWITCH,
        ),
        "enable_cpu_binding": honoured(
            "Gives each worker CPUs of its own. On by default on ARM", kind=_SWITCH
        ),
        "recompute_scheduler_enable": honoured(
            "A decode server hands a preempted request back to its router, to be prefilled again. "
            "It has no effect on other servers, which recompute the prompt themselves",
            kind=_SWITCH,
        ),
        "enable_dsa_cp": honoured(
            "Splits a sparse model's long prompts by tokens across TP. On by default. "
            "Without TP or an indexer it is ignored, and the log says so",
            kind=_SWITCH,
        ),
        "enable_flashcomm1": honoured(
            "Makes MoE layers sequence-parallel under TP without DP. With DP they always are. "
            "It needs TP, EP and a DeepSeek or GLM-5 model, and the log says if it is ignored",
            kind=_SWITCH,
        ),
        "enable_mc2_hierarchy_comm": honoured(
            "True is the same as setting mc2_comm_alg to hierarchy", kind=_SWITCH
        ),
        "enable_mlapo": honoured(
            "Fuses MLA's prolog where the shapes allow. On by default", kind=_SWITCH
        ),
        "enable_multistream_moe": _as("multistream_overlap_shared_expert", _SWITCH),
        "enable_shared_expert_dp": honoured(
            "Keeps the shared expert whole on each rank, by turning on enable_flashcomm1. "
            "Without TP it is always whole",
            kind=_SWITCH,
        ),
        "enable_sparse_li_c8": honoured(
            "Keeps a sparse model's indexer cache in int8", kind=_SWITCH
        ),
        "enable_sparse_sfa_c8": honoured(
            "Keeps a sparse model's latent cache in int8", kind=_SWITCH
        ),
        "enable_weight_nz_layout": honoured(
            "Sets weight_nz_mode to 1 if true, and to 0 if false", kind=_SWITCH
        ),
        "eplb_config": honoured(
            "Counts the experts' load, and copies, places or moves them. "
            "Without expert parallelism it is ignored, and the log says so"
        ),
        **{
            name: honoured("Same as this key in eplb_config", becomes=f"eplb_config.{name}")
            for name in (
                "algorithm_execution_interval",
                "dynamic_eplb",
                "eplb_policy_type",
                "expert_heat_collection_interval",
                "expert_map_path",
                "expert_map_record_path",
            )
        },
        "finegrained_tp_config": honoured(
            "Shards lm_head, the embedding, o_proj or the dense MLP across DP ranks. "
            "With TP above 1 or without DP it is ignored, and the log says so"
        ),
        **_each(honoured("Same as this key in finegrained_tp_config"), *sharding.ONCE_AT_TOP_LEVEL),
        "mc2_comm_alg": honoured(
            "Chooses how A2 dispatches tokens: fullmesh, or hierarchy on 16, 32 or 64 ranks. "
            "A3 supports only fullmesh"
        ),
        "multistream_overlap_shared_expert": honoured(
            "Runs the shared expert on a second stream in ACL graphs. On by default", kind=_SWITCH
        ),
        "profiling_chunk_config": honoured("Varies the size of a pipeline's chunks"),
        "torchair_graph_config": honoured("Compiles the graphs with torchair"),
        "weight_nz_mode": honoured(
            "Uses the NZ layout for no weights (0), int8 weights (1, the default) "
            "or float experts too (2)",
            kind=_TILING,
        ),
        "enable_npugraph_ex": built_in("The layers call fused operators, with no compiler pass"),
        "enable_prefill_mc2": built_in(
            "Without pipeline parallelism, any step uses MC2 dispatch if it fits the operator's "
            "limits and HCCL_BUFFSIZE"
        ),
        "fuse_muls_add": built_in(
            "The scale is folded into the routing weights, so there is no multiplication to fuse"
        ),
        "fuse_norm_quant": built_in(
            "In MLA models, a norm before an int8 layer also quantizes its output"
        ),
        "mlapo_keep_prefill_weights": built_in("A decode server can always prefill"),
        "refresh": built_in("Each engine reads its own settings"),
        "ascend_log_path": ignored("The plugin writes to vLLM's log"),
        "ascend_scheduler_config": ignored("vLLM's own scheduler runs, with vLLM's flags"),
        "ascend_warmup_config": ignored("The plugin has no kernels to compile at start-up"),
        **_each(_IN_ORDER, "batch_job_sched_config", "short_request_first_config"),
        "c8_enable_reshape_optim": ignored(
            "A public operator writes the int8 indexer cache, in place of vllm-ascend's own",
            _UNMEASURED,
        ),
        "decoder_append_prefill_enable": ignored(
            "The plugin has no policy for choosing which prompts a decode server prefills itself",
            "Each turn of a conversation goes through a prefill server",
        ),
        "dyntra_lb_config": ignored(
            "Each DP rank decodes all the requests that it was given",
            "The ranks wait for the one with the most context",
        ),
        **_each(_FUSED_MC2, "enable_fused_mc2", "mega_moe_max_tokens"),
        "enable_kv_nz": _CACHE_LAYOUT,
        "enable_prefill_optimizations": ignored("vllm-ascend does not read it either"),
        **_each(_NO_COMPILER, "enable_static_kernel", "enable_super_kernel"),
        **_each(
            _OWN_KERNEL,
            "enable_transpose_kv_cache_by_block",
            "pa_shape_list",
            "sfa_dcp_force_tmajor_restore",
        ),
        "fuse_qknorm_rope": ignored(
            "torch-npu has no fused operator, so GQA's norms and RoPE run separately", _UNMEASURED
        ),
        "fusion_ops_gmmswigluquant": ignored(
            "SwiGLU and quantization are one operator, after the experts' matmul",
            "That costs one more kernel in each layer with experts",
        ),
        **_each(
            _OTHER_MODELS,
            "fp8_mode",
            "gdn_internal_prefill_checkpoints",
            "multistream_dsv4_dsa_overlap",
            "multistream_engram_overlap",
            "shared_engram",
        ),
        "combine_quant_mode": _lacking("quantized combine"),
        **_each(
            _lacking("dumps of tensors or run-time checks"),
            "dump_config",
            "dump_config_path",
            "kv_pool_range_debug",
            "runtime_config",
            "runtime_config_hot_reload",
            "runtime_config_path",
            "runtime_dump_dir",
            "runtime_report_dir",
        ),
        "dynamic_spec_config": refused(
            "Use num_speculative_tokens_per_batch_size in --speculative-config"
        ),
        **_each(
            refused("To estimate a step under an even load, use preflight with --skew"),
            "enable_force_eplb",
            "force_eplb_peak_to_mean",
        ),
        "enable_kvpp": refused("To spread the cache over ranks, use DCP"),
        **_each(
            _lacking("sharding of weights across PCP ranks"),
            "enable_pcp_embedding_lmhead_weight_sharding",
            "enable_pcp_o_proj_weight_sharding",
        ),
        "enable_reduce_sample": _lacking("sampling from sharded logits"),
        **_each(_lacking("offloading"), "expert_offload_config", "sparse_kv_offload_config"),
        "mix_placement": _lacking("routing of the shared expert"),
        **_each(
            refused("Use --profiler-config"),
            "msmonitor_use_daemon",
            "torch_npu_profiler_with_stack",
        ),
        "npu_op_timeout_seconds": _lacking("per-operator timeout"),
        "quantized_all_reduce_config": _lacking("quantized all-reduce"),
        "rejection_sampler_config": _lacking(
            "draft verification that changes the output distribution"
        ),
        "rl_config": _lacking("sleep mode or weight transfer"),
        "xlite_graph_config": refused("Remove it: the plugin's own graphs are on by default"),
    },
    Place.TORCHAIR: {
        "enabled": honoured("Uses torchair in place of ACL graphs"),
        "graph_batch_sizes": honoured("The request counts that get a graph"),
        "use_cached_graph": honoured("Keeps the compiled graphs on disk"),
        "graph_batch_sizes_init": built_in("Without graph_batch_sizes, the default sizes are used"),
        "enable_kv_nz": _CACHE_LAYOUT,
        **_each(
            _ONE_STREAM,
            "enable_multistream_mla",
            "enable_multistream_moe",
            "enable_multistream_shared_expert",
        ),
        "mode": refused("For ACL graphs, remove torchair_graph_config. For GE graphs, remove mode"),
    },
    Place.BALANCE: {
        "mode": honoured(
            "Keeps the experts where they were loaded (static) or moves them (dynamic)"
        ),
        "dynamic_eplb": honoured("True is the same as setting mode to dynamic"),
        "num_redundant_experts": honoured("Same as this key in --eplb-config"),
        "expert_placement_path": honoured("The placement to start from, in either file format"),
        "expert_map_path": honoured("Same as expert_placement_path"),
        "expert_map_record_path": honoured(
            "Moves experts, and saves the placement here after each rebalancing, "
            "in vllm-ascend's older file format"
        ),
        "load_record_path": honoured("Saves the load here. vllm-ascend has no such key"),
        "load_collection_phase": honoured("Counts all steps, or only prefill or decode steps"),
        "eplb_heat_collection_stage": honoured("Same as load_collection_phase"),
        "expert_heat_collection_interval": honoured(
            "The number of steps over which the load is measured"
        ),
        "algorithm_execution_interval": honoured(
            "The number of additional steps between two rebalancings"
        ),
        **_each(_ONE_POLICY, "eplb_policy_type", "stair_config"),
    },
    Place.CHUNKS: {
        "enabled": built_in("vLLM cuts a pipeline's prefills so that they fill every stage"),
        "min_chunk": honoured("Same as --pp-microbatch-min-tokens", kind=_COUNT),
        **_each(_UNTIMED, "max_fit_chunk", "need_timing", "smooth_factor"),
    },
    Place.SPECULATIVE: {
        "enforce_eager": honoured(
            "Runs the drafter outside the graphs",
            "It is no longer needed. Removing it would save the host about 100 launches for each "
            "draft token of every decode step, and preflight estimates the time",
        ),
        "disable_padded_drafter_batch": ignored(
            "A graph needs the drafter's batch to be padded",
            "The first draft pass also runs over the rejected tokens",
        ),
        "draft_tensor_parallel_size": ignored(
            "The drafter always runs on all of the target's TP ranks", _UNMEASURED
        ),
        "moe_backend": _CUDA_KERNEL,
        "max_model_len": ignored("The drafter drafts at every length that the target serves"),
    },
    Place.CONNECTORS: {
        "AscendStoreConnector": honoured(
            "Joins a shared pool of caches, alone or in a MultiConnector. "
            "If it cannot, the log says why and the server starts"
        ),
    },
    Place.POOL: {
        "backend": honoured("Only mooncake. With another, the server starts without a pool"),
        "cache_prefix": honoured("Servers share blocks only if this is the same"),
        "consumer_is_to_load": honoured(
            "A kv_consumer also loads blocks from the pool", kind=_SWITCH
        ),
        "consumer_is_to_put": honoured("A kv_consumer saves the blocks it decodes", kind=_SWITCH),
        "load_async": built_in("Blocks always load asynchronously, while other requests run"),
        **_each(
            built_in("Each engine names its own socket"), "lookup_rpc_port", "mooncake_rpc_port"
        ),
        "use_layerwise": ignored(
            "A graph has no hook between layers", "A request starts when all its layers have loaded"
        ),
    },
    Place.TRANSFER: {
        "use_ascend_direct": built_in("Mooncake's Ascend build takes that transport by itself"),
        "ascend_local_comm_res_path": ignored(
            "The plugin reads no endpoint files", "Set ASCEND_LOCAL_COMM_RES yourself"
        ),
    },
    Place.ENVIRONMENT: {
        "MAX_PATCHES_WITH_RESIZE": honoured("Tiles InternVL's images by area as well as shape"),
        "VLLM_ASCEND_BALANCE_SCHEDULING": _as("enable_balance_scheduling", _SWITCH),
        "VLLM_ASCEND_ENABLE_FLASHCOMM1": _as("enable_flashcomm1", _SWITCH),
        "VLLM_ASCEND_ENABLE_MLAPO": _as("enable_mlapo", _SWITCH),
        "VLLM_ASCEND_ENABLE_NZ": _as("weight_nz_mode", _TILING),
        "VLLM_FORK_CHILD_RUNNING_OVERFLOW": honoured("Extra sequence slots for forked children"),
        "VLLM_FORK_PARENT_KV_CACHE_THRESHOLD": honoured(
            "The cache usage above which a forking model admits no new request"
        ),
        **_each(_NO_SWITCH, "DYNAMIC_EPLB", "EXPERT_MAP_RECORD"),
        "VLLM_ASCEND_ENABLE_TOPK_OPTIMIZE": built_in("Top-k and top-p run inside the graphs"),
        "MSMONITOR_USE_DAEMON": ignored(
            "The plugin does not report to msMonitor", "Use --profiler-config for a trace"
        ),
        "VLLM_ASCEND_ENABLE_FUSED_MC2": _FUSED_MC2,
        **_each(
            _OWN_KERNEL,
            "VLLM_ASCEND_ENABLE_BATCH_MEMCPY",
            "VLLM_ASCEND_FUSION_OP_TRANSPOSE_KV_CACHE_BY_BLOCK",
        ),
        "VLLM_FORK_DEBUG": ignored("Forked decoding has no log of its own"),
    },
    Place.FLAGS: {
        "--attention-backend": ignored("Attention always runs on Ascend's own operators"),
        **_each(_CUDA_KERNEL, "--moe-backend", "--linear-backend", "--gdn-prefill-backend"),
        **_each(_CUDA_KERNEL, "--sparse-indexer-topk-backend", "--monokernel"),
        **_each(_CUDA_KERNEL, "--mamba-backend", "--mamba-prefill-backend"),
        **_each(_CUDA_KERNEL, "--kda-prefill-backend", "--kda-decode-backend"),
        **_each(_CUDA_KERNEL, "--mamba-ssu-algorithm", "--mm-encoder-attn-backend"),
        "--attention-config": ignored("Its keys tune GPU kernels, except for `indexer_kv_dtype`"),
        "--kernel-config": ignored("Its keys tune GPU kernels"),
        "--dcp-comm-backend": ignored("DCP's ranks always merge their attention by all-to-all"),
        "--attention-config.use_prefill_query_quantization": ignored(
            "It quantizes queries to FP8, which A2 and A3 do not have"
        ),
        "--compilation-config.pass_config": ignored(
            "No compiler pass runs, and the layers call fused operators themselves"
        ),
        "--no-async-scheduling": ignored(
            "It is ignored only with pipeline parallelism, which needs async scheduling"
        ),
        "--eplb-config.communicator": ignored("Experts always move over HCCL"),
        "--eplb-config.enable_migration_batching": ignored(
            "A rank always sends and receives one expert at a time", _UNMEASURED
        ),
    },
}

_ONCE_IGNORED = {
    Place.ADDITIONAL: (
        "enable_balance_scheduling",
        "enable_cpu_binding",
        "enable_dsa_cp",
        "enable_flashcomm1",
        "enable_shared_expert_dp",
        "recompute_scheduler_enable",
    ),
    Place.CHUNKS: ("min_chunk",),
    Place.POOL: ("consumer_is_to_load", "consumer_is_to_put"),
    Place.ENVIRONMENT: tuple(TABLE[Place.ENVIRONMENT]),
}
for _place, _names in _ONCE_IGNORED.items():
    TABLE[_place] |= {name: TABLE[_place][name]._replace(is_lenient=True) for name in _names}
