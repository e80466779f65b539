"""vLLM's Mooncake connector, with the plugin's scheduler and worker classes for P and D."""

from typing import Any

import torch
from typing_extensions import override
from vllm.config import KVTransferConfig, VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorRole
from vllm.distributed.kv_transfer.kv_connector.v1.mooncake.mooncake_connector import (
    MooncakeConnector,
)
from vllm.v1.kv_cache_interface import KVCacheConfig

from vllm_ascend_mtp.sharding.group import as_on_first_shards
from vllm_ascend_mtp.transfer.handover import DecodeRequests, PrefillRequests
from vllm_ascend_mtp.transfer.messages import Failures, Identity, StepOrders
from vllm_ascend_mtp.transfer.receiver import Receiver
from vllm_ascend_mtp.transfer.sender import Sender


class MooncakeConnectorV1(MooncakeConnector):
    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        # The parent's constructor would build vLLM's own scheduler side or worker.
        KVConnectorBase_V1.__init__(self, vllm_config, role, kv_cache_config)
        transfer = vllm_config.kv_transfer_config
        arguments = vllm_config, transfer.engine_id, kv_cache_config
        self.connector_scheduler: Any = None
        self.connector_worker: Any = None
        if role == KVConnectorRole.SCHEDULER:
            side = PrefillRequests if transfer.is_kv_producer else DecodeRequests
            self.connector_scheduler = side(*arguments)
        else:
            self.connector_worker = (Sender if transfer.is_kv_producer else Receiver)(*arguments)

    @property
    @override
    def supports_divergent_local_hybrid_hits(self) -> bool:
        return False

    @classmethod
    @override
    def supports_sleep_mode(cls, kv_transfer_config: KVTransferConfig) -> bool:
        return False

    @classmethod
    @override
    def get_required_kvcache_layout(cls, vllm_config: VllmConfig) -> None:
        """Require no layout, since the attention operators determine it."""

    @override
    def has_connector_metadata(self) -> bool:
        """False, so that attention layers skip the per-layer hooks, which no graph can hold."""
        return False

    def identify(self, model: torch.nn.Module) -> None:
        self.connector_worker.identity = as_on_first_shards(Identity.of(self._vllm_config, model))

    @override
    def bind_connector_metadata(self, connector_metadata: StepOrders) -> None:
        super().bind_connector_metadata(connector_metadata)
        if isinstance(self.connector_worker, Sender):
            self.connector_worker.hold(connector_metadata)

    @override
    def start_load_kv(self, *args: Any, **kwargs: Any) -> None:
        if isinstance(self.connector_worker, Receiver):
            super().start_load_kv(*args, **kwargs)

    @override
    def build_connector_worker_meta(self) -> Failures | None:
        worker = self.connector_worker
        return worker.take_failures() if isinstance(worker, Receiver) else None
