"""A worker's client of the pool."""

import hashlib
import os
import socket
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import torch
import torch_npu
from typing_extensions import override
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.mooncake_store.worker import MooncakeStoreWorker
from vllm.distributed.mooncake_store import MooncakeStoreConfig
from vllm.utils.network_utils import get_ip
from vllm.v1.kv_cache_interface import KVCacheConfig

from vllm_ascend_mtp.sharding.group import as_on_first_shards
from vllm_ascend_mtp.transfer.messages import Identity
from vllm_ascend_mtp.transfer.rank import DEVICE_PAGE, opening_mooncake

VERSION = 1
"""The version of a block's format in the pool. It is part of every key."""
_CONNECT_TIMEOUT_S = 5


def namespace(config: VllmConfig, caches: KVCacheConfig, model: torch.nn.Module) -> str:
    """A key prefix for the model and its cache format. vLLM's keys name only the model's folder."""
    identity, parallel = as_on_first_shards(Identity.of(config, model)), config.parallel_config
    (group,) = caches.kv_cache_groups
    heads = config.model_config.get_num_kv_heads(parallel)
    facts = identity.model, identity.dtype, identity.block_size, heads, list(group.layer_names)
    return f"ascend-mtp-{VERSION}-{hashlib.sha256(repr(facts).encode()).hexdigest()[:16]}"


class StoreRank(MooncakeStoreWorker):
    def __init__(self, vllm_config: VllmConfig, kv_cache_config: KVCacheConfig) -> None:
        _reach(MooncakeStoreConfig.load_from_config().master_server_address)
        with opening_mooncake(get_ip()):
            super().__init__(vllm_config, kv_cache_config)
        self.store: Any = _OnDevice(self.store)
        self.store_service.store = self.store

    @override
    def close(self) -> None:
        super().close()
        if server := getattr(self, "lookup_server", None):
            with suppress(FileNotFoundError):  # Its thread still waits on the socket itself.
                os.unlink(server._ipc_path)


class _OnDevice:
    """Sets the device in vLLM's store threads, since Mooncake's Ascend transport needs one."""

    def __init__(self, store: Any) -> None:
        self._store, self._device = store, torch_npu.npu.current_device()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("batch_"):
            torch_npu.npu.set_device(self._device)
        return getattr(self._store, name)

    def register_buffer(self, address: int, length: int) -> int:
        """Over HCCS a region must start on one of the device's pages."""
        lead = address % DEVICE_PAGE
        return self._store.register_buffer(address - lead, length + lead)


def _reach(master: str) -> None:
    """Check that the master answers. Mooncake would retry at length, and not name the address."""
    if "://" in master:
        return  # This is an etcd address, through which Mooncake finds the master.
    try:
        parts = urlsplit(f"//{master}")
        socket.create_connection((parts.hostname, parts.port or 0), _CONNECT_TIMEOUT_S).close()
    except (OSError, ValueError) as error:
        raise ConnectionError(f"its master at {master} does not answer ({error})") from None
