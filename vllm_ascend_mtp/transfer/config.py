"""Checks `--kv-transfer-config`, and points it at our connector."""

from __future__ import annotations

import importlib
import math
from contextlib import suppress
from typing import TYPE_CHECKING

from vllm_ascend_mtp.compat.middleware import add_middleware
from vllm_ascend_mtp.config.refusals import refuse

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_CONNECTOR = "MooncakeConnectorV1"
_PACKAGE = "vllm_ascend_mtp.transfer"
_EXTRA_SETTINGS = (
    "prefill",
    "decode",
    "use_ascend_direct",
    "kv_lease_duration",
    "num_workers",
    "mooncake_protocol",
    "device_name",
    "prefill_hosts",
)


def configure_transfer(config: VllmConfig) -> None:
    transfer = config.kv_transfer_config
    if transfer is None:
        return
    from vllm_ascend_mtp.transfer.failed_requests import FailedRequests
    from vllm_ascend_mtp.transfer.hosts import PrefillHosts

    add_middleware(FailedRequests)
    if transfer.kv_connector_module_path == f"{_PACKAGE}.connector":
        return
    _check_connector(config)
    _check_numbers(config)
    _check_sizes(config)
    PrefillHosts(config)
    _interleave_by_block(config)
    _check_mooncake()
    transfer.kv_connector = _CONNECTOR
    transfer.kv_connector_module_path = f"{_PACKAGE}.connector"
    # A build of Mooncake without this transport falls back to RDMA, and then to TCP.
    transfer.kv_connector_extra_config.setdefault("mooncake_protocol", "ascend")


def _check_connector(config: VllmConfig) -> None:
    transfer = config.kv_transfer_config
    if transfer.kv_connector not in (_CONNECTOR, "MooncakeConnector"):
        refuse(
            f"the KV connector {transfer.kv_connector!r} is not supported",
            f'Use "kv_connector": "{_CONNECTOR}"',
        )
    if not (transfer.kv_connector_module_path or "vllm_ascend.").startswith("vllm_ascend."):
        refuse(
            "a connector from another module is not supported", "Remove kv_connector_module_path"
        )
    if transfer.kv_role == "kv_both":
        refuse("the role kv_both is not supported", "Use kv_producer or kv_consumer")
    if not 0 < transfer.kv_port < 2**16:
        refuse(f"kv_port is {transfer.kv_port}", "Use a port from 1 to 65535")
    for key in transfer.kv_connector_extra_config:
        if key not in _EXTRA_SETTINGS:
            refuse(
                f"kv_connector_extra_config has no setting {key!r}",
                f"The settings are: {', '.join(_EXTRA_SETTINGS)}",
            )


def _check_numbers(config: VllmConfig) -> None:
    """vLLM would fail on a bad value only after the weights have loaded."""
    extra = config.kv_transfer_config.kv_connector_extra_config
    if type(workers := extra.get("num_workers", 1)) is not int or workers < 1:
        refuse(f"num_workers is {workers!r}", "Use a whole number, 1 or more")
    for key in ("mooncake_protocol", "device_name"):
        if not isinstance(name := extra.get(key, ""), str):
            refuse(f"{key} is {name!r}", "Use a name, in quotes")
    if (lease := extra.get("kv_lease_duration")) is not None:
        with suppress(TypeError, ValueError):
            if 0 < float(lease) < math.inf:
                return
        refuse(f"kv_lease_duration is {lease!r}", "Use a positive number of seconds")


def _check_sizes(config: VllmConfig) -> None:
    """Check only this server's parallel sizes. The peer's come from the handshake."""
    transfer, parallel = config.kv_transfer_config, config.parallel_config
    side = "prefill" if transfer.is_kv_producer else "decode"
    sizes = transfer.get_from_extra_config(side, {})
    if not isinstance(sizes, dict):
        refuse(f'"{side}" is not an object', f'Write it as "{side}": {{"tp_size": 8}}')
    actual = {"tp_size": parallel.tensor_parallel_size, "dp_size": parallel.data_parallel_size}
    for key, size in actual.items():
        if str(sizes.get(key, size)) != str(size):
            refuse(
                f'"{side}" gives {key} as {sizes[key]}, and this server has {size}',
                f'Correct or remove "{side}" in kv_connector_extra_config',
            )


def _interleave_by_block(config: VllmConfig) -> None:
    parallel, block_size = config.parallel_config, config.cache_config.block_size
    if parallel.decode_context_parallel_size == 1:
        return
    given = {parallel.dcp_kv_cache_interleave_size} - {1}
    if not parallel._allow_auto_resolve_cp_interleave_size:
        given.add(parallel.cp_kv_cache_interleave_size)
    if others := given - {block_size}:
        refuse(
            f"the cache moves in whole blocks, so DCP must interleave by the block size, "
            f"{block_size}, not by {min(others)}",
            "Remove --cp-kv-cache-interleave-size",
        )
    parallel.cp_kv_cache_interleave_size = block_size


def _check_mooncake() -> None:
    try:
        importlib.import_module("mooncake.engine")
    except ImportError as error:
        refuse(
            f"Mooncake's transfer engine does not load ({error})",
            "Install mooncake-transfer-engine-npu on Ascend. Elsewhere install "
            "mooncake-transfer-engine-non-cuda, with libibverbs1, libnuma1 and libcurl4",
        )
