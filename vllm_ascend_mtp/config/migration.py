"""What becomes of the settings in command lines written for vllm-ascend or for CUDA.

An ignored setting is logged and then removed, so that no later process of the server meets it.
docs/migration.md is made from `TABLE`.
"""

from __future__ import annotations

import difflib
import logging
import os
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from enum import Enum
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from vllm.logger import init_logger, suppress_logging

from vllm_ascend_mtp.config import sharding
from vllm_ascend_mtp.config.model_traits import (
    is_sparse,
    splits_tokens_for_experts,
    why_experts_stay,
)
from vllm_ascend_mtp.config.refusals import refuse

if TYPE_CHECKING:
    from vllm import EngineArgs
    from vllm.config import KVTransferConfig, ParallelConfig, VllmConfig

logger = init_logger("vllm.ascend_mtp")


class Place(Enum):
    ADDITIONAL = "--additional-config"
    TORCHAIR = "torchair_graph_config"
    BALANCE = "eplb_config"
    SPECULATIVE = "--speculative-config"
    CONNECTORS = "MultiConnector"
    TRANSFER = "kv_connector_extra_config"
    ENVIRONMENT = "the environment"
    FLAGS = "the command line"


class Rule(NamedTuple):
    outcome: Literal["honoured", "ignored", "refused"]
    note: str
    """What an honoured setting does, why one is ignored, or what to use for a refused one."""
    hint: str = ""
    """Logged when an honoured setting is on."""


honoured, ignored, refused = (partial(Rule, each) for each in ("honoured", "ignored", "refused"))

_BALANCE = ignored("Each DP rank admits its requests without regard to the others' load")
_CACHE_LAYOUT = ignored("The cache keeps the plain ND layout")
_FLASHCOMM_VARIABLE = "VLLM_ASCEND_ENABLE_FLASHCOMM1"
_FUSED_MC2 = ignored("Dispatch, the experts and combine run as separate operators")
_NO_SWITCH = ignored("The keys of eplb_config take effect without it")
_ONE_POLICY = ignored("vLLM's own policy places the experts")
_ONE_STREAM = ignored("A torchair graph runs on one stream")
_NO_PASSES = ignored("The layers call the fused operators themselves, with no compiler pass")
_SCHEDULER = ignored("vLLM's own scheduler runs, with vLLM's flags")

TABLE: dict[Place, dict[str, Rule]] = {
    Place.ADDITIONAL: {
        "ascend_compilation_config": _NO_PASSES,
        "ascend_fusion_config": _NO_PASSES,
        "ascend_scheduler_config": _SCHEDULER,
        "c8_enable_reshape_optim": ignored("One operator writes the int8 indexer cache"),
        "enable_balance_scheduling": _BALANCE,
        "enable_cpu_binding": ignored("The plugin pins no process to a CPU. Use numactl for that"),
        "enable_dsa_cp": honoured(
            "Splits a sparse model's long prompts by tokens across TP. On by default. "
            "Without TP or an indexer it is ignored, and the log says so"
        ),
        "enable_flashcomm1": honoured(
            "Makes MoE sequence-parallel under TP alone. With DP it always is. "
            "It needs TP, EP and a DeepSeek or a GLM-5, and the log says if it is ignored"
        ),
        "enable_fused_mc2": _FUSED_MC2,
        "enable_kv_nz": _CACHE_LAYOUT,
        "enable_mlapo": honoured("Fuses MLA's prolog where the shapes allow. On by default"),
        "enable_shared_expert_dp": ignored("vLLM's model decides how shared experts are sharded"),
        "enable_sparse_li_c8": honoured("Keeps a sparse model's indexer cache in int8"),
        "enable_sparse_sfa_c8": honoured("Keeps a sparse model's latent cache in int8"),
        "eplb_config": honoured(
            "Counts the experts' load, and copies, places or moves them. "
            "Without expert parallelism it is ignored, and the log says so"
        ),
        "finegrained_tp_config": honoured(
            "Shards lm_head, the embedding, o_proj or the dense MLP across DP ranks. "
            "With TP above 1 or without DP it is ignored, and the log says so"
        ),
        **dict.fromkeys(
            sharding.ONCE_AT_TOP_LEVEL, honoured("As the same key in finegrained_tp_config")
        ),
        "multistream_overlap_shared_expert": honoured(
            "Runs the shared expert on a second stream in ACL graphs. On by default"
        ),
        "recompute_scheduler_enable": ignored(
            "A decode server recomputes a preempted request itself, and logs that it does"
        ),
        "scheduler_config": _SCHEDULER,
        "torchair_graph_config": honoured("Compiles the graphs with torchair"),
        "weight_nz_mode": honoured(
            "Tiles no weights (0), int8 ones (1, the default) or float experts too (2)"
        ),
    },
    Place.TORCHAIR: {
        "enabled": honoured("Uses torchair in place of ACL graphs"),
        "graph_batch_sizes": honoured("The request counts that get a graph"),
        "use_cached_graph": honoured("Keeps the compiled graphs on disk"),
        "enable_kv_nz": _CACHE_LAYOUT,
        "enable_multistream_mla": _ONE_STREAM,
        "enable_multistream_moe": _ONE_STREAM,
        "graph_batch_sizes_init": ignored("Without graph_batch_sizes, the default sizes are used"),
        "mode": refused("For ACL graphs, remove torchair_graph_config. For GE's, remove mode"),
    },
    Place.BALANCE: {
        "mode": honoured(
            "Keeps the experts where they were loaded (static) or moves them (dynamic)"
        ),
        "dynamic_eplb": honoured("If it is true, as the dynamic mode"),
        "num_redundant_experts": honoured("As the same key in --eplb-config"),
        "expert_placement_path": honoured("The placement to start from, in either form of file"),
        "expert_map_path": honoured("As expert_placement_path"),
        "expert_map_record_path": honoured(
            "Moves experts, and saves the placement here after each rebalancing, in the older form"
        ),
        "load_record_path": honoured("Saves the load here. vllm-ascend has no such key"),
        "load_collection_phase": honoured("Counts all steps, or only prefill or decode steps"),
        "eplb_heat_collection_stage": honoured("As load_collection_phase"),
        "expert_heat_collection_interval": honoured("The steps whose load decides a placement"),
        "algorithm_execution_interval": honoured("The further steps between two rebalancings"),
        "eplb_policy_type": _ONE_POLICY,
        "stair_config": _ONE_POLICY,
    },
    Place.SPECULATIVE: {
        "enforce_eager": honoured(
            "Runs the drafter outside the graphs",
            "It is no longer needed: remove it, and the drafter replays from the graphs too",
        ),
        "disable_padded_drafter_batch": ignored("A graph needs the drafter's batch to be padded"),
    },
    Place.CONNECTORS: {
        "AscendStoreConnector": ignored(
            "There is no shared pool of caches, only each server's own prefix cache"
        ),
    },
    Place.TRANSFER: {
        "ascend_local_comm_res_path": ignored(
            "The plugin reads no endpoint files. Set ASCEND_LOCAL_COMM_RES yourself"
        ),
        "use_ascend_direct": ignored("Mooncake's Ascend build takes that transport by itself"),
    },
    Place.ENVIRONMENT: {
        "DYNAMIC_EPLB": _NO_SWITCH,
        "EXPERT_MAP_RECORD": _NO_SWITCH,
        "MAX_PATCHES_WITH_RESIZE": honoured("Tiles InternVL's images by area as well as shape"),
        "VLLM_ASCEND_BALANCE_SCHEDULING": _BALANCE,
        _FLASHCOMM_VARIABLE: honoured("If it is 1, as enable_flashcomm1"),
        "VLLM_ASCEND_ENABLE_FUSED_MC2": _FUSED_MC2,
        "VLLM_ASCEND_ENABLE_MLAPO": ignored("That is the default, and enable_mlapo turns it off"),
        "VLLM_ASCEND_ENABLE_NZ": ignored(
            "Int8 weights are tiled by default, and weight_nz_mode changes that"
        ),
        "VLLM_ASCEND_ENABLE_TOPK_OPTIMIZE": ignored("Top-k and top-p run inside the graphs"),
        "VLLM_FORK_CHILD_RUNNING_OVERFLOW": honoured("Extra sequence slots for forked children"),
        "VLLM_FORK_DEBUG": ignored("Forked decoding has no log of its own"),
        "VLLM_FORK_PARENT_KV_CACHE_THRESHOLD": honoured(
            "The cache usage above which a forking model admits no new request"
        ),
    },
    Place.FLAGS: {
        "--attention-backend": ignored("Attention always runs on Ascend's own operators"),
        "--attention-config.use_prefill_query_quantization": ignored(
            "It quantizes queries to FP8, which A2 and A3 do not have"
        ),
        "--eplb-config.communicator": ignored("Experts always move over HCCL"),
        "--eplb-config.enable_migration_batching": ignored(
            "A rank always sends and receives one expert at a time"
        ),
    },
}
_THEIR_PREFIX, _OUR_PREFIX = "VLLM_ASCEND_", "VLLM_ASCEND_MTP_"

ignored_so_far: dict[tuple[Place, str], str] = {}
"""The settings that this process has ignored, each with the reason."""


def _sift(place: Place, given: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that are left when the ignored ones have gone."""
    kept = {}
    for name, value in given.items():
        rule = TABLE[place].get(name)
        if rule is None or rule.outcome == "honoured":
            kept[name] = value
            if rule and rule.hint and value:
                logger.warning("Honouring %s in %s. %s.", name, place.value, rule.hint)
        elif rule.outcome == "ignored":
            _ignore(place, name, rule.note)
        else:
            refuse(f"{name} in {place.value} is not supported", rule.note)
    return kept


def _ignore(place: Place, name: str, reason: str) -> None:
    logger.warning("Ignoring %s in %s. %s.", name, place.value, reason)
    ignored_so_far[place, name] = reason


def migrate_environment() -> None:
    from vllm import envs

    rules = TABLE[Place.ENVIRONMENT]
    for name in os.environ.keys() - _sift(Place.ENVIRONMENT, os.environ).keys():
        del os.environ[name]
    theirs = [name.removeprefix(_THEIR_PREFIX) for name in rules if name.startswith(_THEIR_PREFIX)]
    for name in os.environ:
        if name in rules:  # Or vLLM reports it as unknown.
            envs.environment_variables.setdefault(name, partial(os.getenv, name))
        elif name.startswith(_THEIR_PREFIX) and not name.startswith(_OUR_PREFIX):
            # Beside the long prefix that they share, any two names would be close.
            for close in difflib.get_close_matches(
                name.removeprefix(_THEIR_PREFIX), theirs, 1, 0.8
            ):
                logger.warning("%s is unknown. Did you mean %s?", name, _THEIR_PREFIX + close)


def migrate_speculation(arguments: EngineArgs) -> None:
    if arguments.speculative_config:
        with _aloud_once(arguments):
            arguments.speculative_config = _sift(Place.SPECULATIVE, arguments.speculative_config)


def migrate_config(config: VllmConfig) -> None:
    with _aloud_once(config.parallel_config):
        _migrate_flags(config)
        _migrate_additional(config)
        _migrate_transfer(config)


def _aloud_once(process: EngineArgs | ParallelConfig) -> AbstractContextManager[None]:
    """Each of several API servers reads the command line again, after their launcher."""
    repeats = process._api_process_count > 1 and process._api_process_rank >= 0
    return suppress_logging(logging.WARNING) if repeats else nullcontext()


def _migrate_additional(config: VllmConfig) -> None:
    if isinstance(config.additional_config, dict):
        config.additional_config = kept = _sift(Place.ADDITIONAL, config.additional_config)
        if isinstance(torchair := kept.get(Place.TORCHAIR.value), dict):
            kept[Place.TORCHAIR.value] = _sift(Place.TORCHAIR, torchair)
        sharding.nest_older_spellings(kept)
        if sharding.KEY in kept and (reason := sharding.why_without_effect(config.parallel_config)):
            del kept[sharding.KEY]
            _ignore(Place.ADDITIONAL, sharding.KEY, reason)
        _migrate_flashcomm(config, kept)
        _migrate_dsa_cp(config, kept)
        _migrate_balance(config, kept)


def _migrate_balance(config: VllmConfig, kept: dict[str, Any]) -> None:
    key = Place.BALANCE.value
    if config.model_config is None or not isinstance(kept.get(key), dict):
        return
    kept[key] = _sift(Place.BALANCE, kept[key])
    if kept[key] and (reason := why_experts_stay(config)):
        del kept[key]
        _ignore(Place.ADDITIONAL, key, reason)


def _migrate_dsa_cp(config: VllmConfig, kept: dict[str, Any]) -> None:
    key, model = "enable_dsa_cp", config.model_config
    if model is None or kept.get(key) is not True:
        return
    if config.parallel_config.tensor_parallel_size == 1 or not is_sparse(model):
        del kept[key]
        _ignore(Place.ADDITIONAL, key, "It needs TP and a model with sparse attention")


def _migrate_flashcomm(config: VllmConfig, kept: dict[str, Any]) -> None:
    key = "enable_flashcomm1"
    if config.model_config is None:
        return
    if config.parallel_config.tensor_parallel_size > 1 and os.getenv(_FLASHCOMM_VARIABLE) == "1":
        kept.setdefault(key, True)
    if kept.get(key) is True and not splits_tokens_for_experts(config):
        kept[key] = False
        _ignore(Place.ADDITIONAL, key, "It needs TP, EP and a DeepSeek or a GLM-5")


def _migrate_transfer(config: VllmConfig) -> None:
    if (transfer := config.kv_transfer_config) is None:
        return
    if transfer.kv_connector == "MultiConnector":
        config.kv_transfer_config = transfer = _only_connector(transfer)
    transfer.kv_connector_extra_config = _sift(Place.TRANSFER, transfer.kv_connector_extra_config)


def _migrate_flags(config: VllmConfig) -> None:
    attention, eplb = config.attention_config, config.parallel_config.eplb_config
    flags = {
        "--attention-backend": attention.backend,
        "--attention-config.use_prefill_query_quantization": (
            attention.use_prefill_query_quantization
        ),
        "--eplb-config.communicator": eplb.communicator,
        "--eplb-config.enable_migration_batching": eplb.enable_migration_batching,
    }
    _sift(Place.FLAGS, {flag: value for flag, value in flags.items() if value})
    attention.backend, attention.use_prefill_query_quantization = None, False
    eplb.communicator, eplb.enable_migration_batching = None, False


def _only_connector(outer: KVTransferConfig) -> KVTransferConfig:
    listed = outer.get_from_extra_config("connectors", [])
    names = _sift(Place.CONNECTORS, {str(each.get("kv_connector")): True for each in listed})
    kept = [each for each in listed if str(each.get("kv_connector")) in names]
    if len(kept) != 1:
        refuse(
            f"MultiConnector needs exactly one connector that is not ignored, and has {len(kept)}",
            "Use one MooncakeConnectorV1",
        )
    shared = {"engine_id": outer.engine_id, "kv_load_failure_policy": outer.kv_load_failure_policy}
    return type(outer)(**shared | kept[0])
