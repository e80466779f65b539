"""Applies the migration table to a command line that was written for vllm-ascend or for CUDA.

A setting that is ignored or built in is recorded and then removed, so that the server's other
processes never see it.
"""

from __future__ import annotations

import logging
import os
import re
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, fields
from functools import partial
from typing import TYPE_CHECKING, Any

from vllm.logger import init_logger, suppress_logging

from vllm_ascend_mtp.config.additional import migrate_additional
from vllm_ascend_mtp.config.outcomes import RECORD, Place, pending, record
from vllm_ascend_mtp.config.pool import POOL, add_pool
from vllm_ascend_mtp.config.refusals import refuse
from vllm_ascend_mtp.config.sifting import sift
from vllm_ascend_mtp.config.spelling import closest
from vllm_ascend_mtp.config.table import TABLE

if TYPE_CHECKING:
    from vllm import EngineArgs
    from vllm.config import KVTransferConfig, ParallelConfig, VllmConfig

logger = init_logger("vllm.ascend_mtp")

_THEIRS = re.compile("VLLM_ASCEND_(?!MTP_)")
_KERNEL_CHOICES = (
    *("moe_backend", "linear_backend", "sparse_indexer_topk_backend", "monokernel"),
    *("gdn_prefill_backend", "kda_prefill_backend", "kda_decode_backend", "dcp_comm_backend"),
    *("mamba_backend", "mamba_prefill_backend", "mamba_ssu_algorithm", "mm_encoder_attn_backend"),
)
# The keys of `--attention-config` and `--kernel-config` that are dealt with elsewhere.
_KNOWN_KEYS = {
    *("indexer_kv_dtype", "use_non_causal", "hisparse_config"),
    *("backend", "use_prefill_query_quantization", "enable_jit_warmup"),
}


def migrate_environment() -> None:
    """Start a new record, since this is the first hook that vLLM calls for each command line."""
    from vllm import envs

    pending.clear()
    rules, given = TABLE[Place.ENVIRONMENT], _variables()
    for name in given.keys() - sift(Place.ENVIRONMENT, given).keys():
        del os.environ[name]
    for name in os.environ:
        if name in rules:  # Otherwise vLLM warns that it is unknown.
            envs.environment_variables.setdefault(name, partial(os.getenv, name))
        elif _THEIRS.match(name) and (close := closest(name, rules)):
            logger.warning("%s is unknown. Did you mean %s?", name, close)


def migrate_arguments(arguments: EngineArgs) -> None:
    """Handle the arguments on which vLLM would fail before the platform sees the config."""
    if (transfer := arguments.kv_transfer_config) is not None:
        listed = transfer.get_from_extra_config("connectors", [])
        if not isinstance(listed, list | tuple) or any(type(each) is not dict for each in listed):
            refuse(
                "MultiConnector's connectors are not a list of objects",
                'Write them like [{"kv_connector": "MooncakeConnectorV1", ...}]',
            )
    with _quiet_in_api_servers(arguments):
        _drop_kernel_choices(arguments)
        if arguments.speculative_config:
            arguments.speculative_config = sift(Place.SPECULATIVE, arguments.speculative_config)


def migrate_config(config: VllmConfig) -> None:
    if config.model_config is None:
        return
    if not isinstance(given := config.additional_config, dict):
        refuse(f"--additional-config is {given!r}", 'Use an object, like {"lengths": "exact"}')
    with _quiet_in_api_servers(config.parallel_config):
        _migrate_flags(config)
        _migrate_transfer(config)
        # vLLM checks a config again in each process, and whenever it copies one.
        migrate_additional(config, {} if RECORD in given else sift(Place.ENVIRONMENT, _variables()))
        if RECORD not in given and _only_the_drafter_is_eager(config):
            record(Place.SPECULATIVE, "enforce_eager", TABLE[Place.SPECULATIVE]["enforce_eager"])
    config.additional_config[RECORD] = [*given.get(RECORD, ()), *map(list, pending)]
    pending.clear()


def _drop_kernel_choices(arguments: EngineArgs) -> None:
    """Some of them have both a flag and a key in `--kernel-config`."""
    for name in _KERNEL_CHOICES:
        default = getattr(type(arguments), name)
        for holder in arguments, arguments.kernel_config:
            if getattr(holder, name, default) != default:
                flag = "--" + name.replace("_", "-")
                record(Place.FLAGS, flag, TABLE[Place.FLAGS][flag])
                setattr(holder, name, default)
    for flag, given in (
        ("--attention-config", arguments.attention_config),
        ("--kernel-config", arguments.kernel_config),
    ):
        defaults = vars(type(given)())
        tuning = {name: defaults[name] for name in defaults.keys() - _KNOWN_KEYS}
        if any(getattr(given, name) != default for name, default in tuning.items()):
            record(Place.FLAGS, flag, TABLE[Place.FLAGS][flag])
            vars(given).update(tuning)


def _only_the_drafter_is_eager(config: VllmConfig) -> bool:
    from vllm.config import CUDAGraphMode

    return bool(getattr(config.speculative_config, "enforce_eager", False)) and not (
        config.model_config.enforce_eager
        or config.compilation_config.cudagraph_mode == CUDAGraphMode.NONE
        or config.parallel_config.pipeline_parallel_size > 1
    )


def _variables() -> dict[str, str]:
    return {
        name: text for name in TABLE[Place.ENVIRONMENT] if (text := os.getenv(name, "").strip())
    }


def _quiet_in_api_servers(process: EngineArgs | ParallelConfig) -> AbstractContextManager[None]:
    """Silence the log in API server processes, which parse the launcher's command line again."""
    repeats = process._api_process_count > 1 and process._api_process_rank >= 0
    return suppress_logging(logging.WARNING) if repeats else nullcontext()


def _migrate_transfer(config: VllmConfig) -> None:
    if (transfer := config.kv_transfer_config) is None:
        return
    pool = None
    if transfer.kv_connector == "MultiConnector":
        transfer, pool = _hand_over_and_pool(transfer)
    elif transfer.kv_connector == POOL:
        pool = asdict(transfer)
        transfer = None
    config.kv_transfer_config = transfer
    if transfer is not None:
        extra = transfer.kv_connector_extra_config
        transfer.kv_connector_extra_config = sift(Place.TRANSFER, extra)
    if pool is not None:
        add_pool(config, pool)


def _migrate_flags(config: VllmConfig) -> None:
    attention, passes = config.attention_config, config.compilation_config.pass_config
    eplb = config.parallel_config.eplb_config
    fusions = [each.name for each in fields(passes) if each.name.startswith(("fuse_", "enable_"))]
    flags = {
        "--attention-backend": attention.backend,
        "--attention-config.use_prefill_query_quantization": (
            attention.use_prefill_query_quantization
        ),
        "--compilation-config.pass_config": any(getattr(passes, name) for name in fusions),
        "--eplb-config.communicator": eplb.communicator,
        "--eplb-config.enable_migration_batching": eplb.enable_migration_batching,
    }
    sift(Place.FLAGS, flags)
    attention.backend, attention.use_prefill_query_quantization = None, False
    eplb.communicator, eplb.enable_migration_batching = None, False
    if images := config.model_config.multimodal_config:  # It was built before the flag was dropped.
        images.mm_encoder_attn_backend = None
    for name in fusions:  # vLLM would turn some on, and log that they run.
        setattr(passes, name, False)
    _force_async_scheduling_for_pipeline(config)


def _force_async_scheduling_for_pipeline(config: VllmConfig) -> None:
    from vllm.v1.executor.abstract import Executor

    flag, scheduler = "--no-async-scheduling", config.scheduler_config
    if config.parallel_config.pipeline_parallel_size == 1 or scheduler.async_scheduling:
        return
    if Executor.get_class(config).supports_async_scheduling():
        record(Place.FLAGS, flag, TABLE[Place.FLAGS][flag])
        scheduler.async_scheduling = True


def _hand_over_and_pool(
    outer: KVTransferConfig,
) -> tuple[KVTransferConfig | None, dict[str, Any] | None]:
    listed = outer.get_from_extra_config("connectors", [])
    pool = next((each for each in listed if each.get("kv_connector") == POOL), None)
    others = [each for each in listed if each.get("kv_connector") != POOL]
    if len(others) > 1 or not listed:
        refuse(
            f"MultiConnector takes one connector besides the cache pool, but has {len(others)}",
            "Use one MooncakeConnectorV1",
        )
    shared = {"engine_id": outer.engine_id, "kv_load_failure_policy": outer.kv_load_failure_policy}
    transfer = type(outer)(**shared | others[0]) if others else None
    return transfer, pool and {"kv_role": outer.kv_role} | pool
