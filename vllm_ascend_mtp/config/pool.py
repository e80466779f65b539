"""Translates `AscendStoreConnector`'s settings into those of vLLM's Mooncake store connector.

A server with a pool has one outer connector, which holds the pool and any P/D connector. It takes
the P/D connector's role and settings, so that the rest of the plugin can ignore the pool. Without a
P/D connector its role is `kv_both`.
"""

from __future__ import annotations

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vllm_ascend_mtp.config.files import fault_of
from vllm_ascend_mtp.config.outcomes import Place, ignored, record
from vllm_ascend_mtp.config.sifting import sift
from vllm_ascend_mtp.config.spelling import remedy_for
from vllm_ascend_mtp.config.table import TABLE

if TYPE_CHECKING:
    from vllm.config import KVTransferConfig, VllmConfig

POOL = "AscendStoreConnector"
WITHOUT_A_POOL = "A prefix that only another server has seen is computed again"
_OUTER = "ConnectorWithPool"
_MODULE = "vllm_ascend_mtp.pool.connector"
_FILE = "MOONCAKE_CONFIG_PATH"


def has_pool(config: VllmConfig) -> bool:
    return getattr(config.kv_transfer_config, "kv_connector_module_path", None) == _MODULE


def hands_over(config: VllmConfig) -> bool:
    """Whether this is a prefill or a decode server."""
    transfer = config.kv_transfer_config
    return transfer is not None and not (has_pool(config) and transfer.kv_role == "kv_both")


def add_pool(config: VllmConfig, given: dict[str, Any]) -> None:
    """Add the pool connector that `given` describes to a config with at most a P/D connector."""
    extra = given.get("kv_connector_extra_config") or {}
    if reason := _why_not(config, extra) or _fault_of_the_file():
        record(Place.CONNECTORS, POOL, ignored(reason, WITHOUT_A_POOL))
        return
    kept = sift(Place.POOL, extra)
    for key in kept.keys() - TABLE[Place.POOL].keys():
        remedy = remedy_for(key, TABLE[Place.POOL]).removesuffix(".")
        record(Place.POOL, key, ignored("The plugin does not know it", remedy))
    consumes = given.get("kv_role") == "kv_consumer"
    settings = {
        "cache_prefix": str(kept.get("cache_prefix", "")),
        "enable_lookup": not consumes or kept.get("consumer_is_to_load", False),
        "save_decode_cache": consumes and kept.get("consumer_is_to_put", False),
        "lookup_async": True,  # A slow master must not hold up the running requests.
        "lookup_rpc_port": uuid.uuid4().hex[:12],  # It only names a local socket.
        # A process can register device memory with only one transfer engine.
        "reuse_pd_transfer_engine": config.kv_transfer_config is not None,
    }
    pool = {
        "kv_connector": POOL,
        "kv_connector_module_path": _MODULE,
        "kv_role": "kv_consumer" if consumes else "kv_both",
        "kv_connector_extra_config": settings,
    }
    config.kv_transfer_config = _joined(config.kv_transfer_config, pool)


@contextmanager
def pool_set_aside(config: VllmConfig) -> Iterator[None]:
    """Within this context the config holds only the P/D connector, or none if there is none."""
    if not has_pool(config):
        yield
        return
    outer = config.kv_transfer_config
    *others, pool = outer.kv_connector_extra_config["connectors"]
    transfer = type(outer)(**others[0], engine_id=outer.engine_id) if others else None
    config.kv_transfer_config = transfer
    yield
    config.kv_transfer_config = _joined(transfer, pool) if transfer else outer


def _joined(transfer: KVTransferConfig | None, pool: dict[str, Any]) -> KVTransferConfig:
    from vllm.config import KVTransferConfig

    connectors = [pool]
    if transfer is None:
        transfer = KVTransferConfig(kv_connector=_OUTER, kv_role="kv_both")
    else:  # vLLM gives each connector the outer one's id, which it extends under DP.
        connectors.insert(0, {k: v for k, v in asdict(transfer).items() if k != "engine_id"})
    loads = pool["kv_connector_extra_config"]["enable_lookup"]
    return replace(
        transfer,
        kv_connector=_OUTER,
        kv_connector_module_path=_MODULE,
        kv_connector_extra_config=transfer.kv_connector_extra_config | {"connectors": connectors},
        # The pool may lose a block between the lookup and the load.
        kv_load_failure_policy="recompute" if loads else transfer.kv_load_failure_policy,
    )


def _why_not(config: VllmConfig, extra: Any) -> str | None:
    parallel = config.parallel_config
    if not isinstance(extra, dict):
        return "Its kv_connector_extra_config is not an object"
    if str(backend := extra.get("backend", "mooncake")).lower() != "mooncake":
        return f"Its backend is {backend!r}, and the plugin has only mooncake"
    if parallel.world_size > parallel.tensor_parallel_size or (
        parallel.decode_context_parallel_size > 1
    ):
        return "A server with a pipeline or context parallelism cannot join a pool"
    return None


def _fault_of_the_file() -> str | None:
    from vllm.distributed.mooncake_store import MooncakeStoreConfig

    if not (name := os.getenv(_FILE)):
        return f"{_FILE} is not set"
    if fault := fault_of(Path(name)):
        return fault[0]
    try:
        store = MooncakeStoreConfig.from_file(name)
    except (ValueError, TypeError, AttributeError) as error:
        return f"{name} cannot be used ({error})"
    for key in ("master_server_address", "metadata_server"):
        if not (isinstance(text := getattr(store, key), str) and text):
            return f"{name} has no {key}"
    return None
