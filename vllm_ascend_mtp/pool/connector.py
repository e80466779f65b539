"""vLLM's store connector, and the outer connector that holds it and any P/D connector."""

import copy
from dataclasses import dataclass, replace
from typing import Any

import torch
from typing_extensions import override
from vllm.config import KVTransferConfig, VllmConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorHandshakeMetadata,
    KVConnectorRole,
)
from vllm.distributed.kv_transfer.kv_connector.v1.mooncake_store.connector import (
    MooncakeStoreConnector,
)
from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import (
    MultiConnector,
    MultiKVConnectorWorkerMetadata,
)
from vllm.logger import init_logger

from vllm_ascend_mtp.config.pool import WITHOUT_A_POOL
from vllm_ascend_mtp.pool.saves import SoundSaves
from vllm_ascend_mtp.pool.store import StoreRank, namespace
from vllm_ascend_mtp.transfer.connector import MooncakeConnectorV1
from vllm_ascend_mtp.transfer.rank import gather_from_engine

logger = init_logger("vllm.ascend_mtp")


class AscendStoreConnector(MooncakeStoreConnector):
    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: Any = None
    ) -> None:
        # The parent's constructor would join the pool before the model is known.
        KVConnectorBase_V1.__init__(self, vllm_config, role, kv_cache_config)
        self._kv_cache_events = None
        self.connector_worker: StoreRank | None = None
        if role == KVConnectorRole.SCHEDULER:
            self.connector_scheduler = SoundSaves(vllm_config, kv_cache_config)

    @property
    @override
    def requires_kv_delivery(self) -> bool:
        return False

    @classmethod
    @override
    def supports_sleep_mode(cls, kv_transfer_config: KVTransferConfig) -> bool:
        return False

    def join(self, model: torch.nn.Module) -> str | None:
        """Join the pool on all ranks or on none, since a hit needs them all. Return any error."""
        config, transfer = copy.copy(self._vllm_config), self._kv_transfer_config
        extra, fault = dict(transfer.kv_connector_extra_config), None
        extra["cache_prefix"] += namespace(config, self._kv_cache_config, model)
        config.kv_transfer_config = replace(transfer, kv_connector_extra_config=extra)
        try:
            self.connector_worker = StoreRank(config, self._kv_cache_config)
        except (ImportError, OSError, RuntimeError, ValueError) as error:
            fault = str(error).removesuffix(".")
        if fault := next(filter(None, gather_from_engine(fault)), None):
            self.shutdown()
        return fault


@dataclass
class _Joined(KVConnectorHandshakeMetadata):
    has_joined: bool


class _Reports(MultiKVConnectorWorkerMetadata):
    """Passes on why pulls failed, since `TransferScheduler` sees only the outer metadata."""

    @property
    def reasons(self) -> dict[str, str]:
        return getattr(self.metadata[0], "reasons", {})

    @override
    def aggregate(self, other: Any) -> "_Reports":
        return _Reports(super().aggregate(other).metadata)


class ConnectorWithPool(MultiConnector):
    """The pool is the last connector. If joining fails, the scheduler and the workers drop it."""

    fault: str | None = None

    def identify(self, model: torch.nn.Module) -> None:
        *others, pool = self._connectors
        for connector in others:
            connector.identify(model)
        self.fault = pool.join(model)
        if self.fault:
            logger.warning("This server runs without its pool: %s. %s.", self.fault, WITHOUT_A_POOL)
            self._connectors.pop()

    @override
    def get_handshake_metadata(self) -> _Joined:
        return _Joined(self.fault is None)

    @override
    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[Any, _Joined]) -> None:
        if not all(each.has_joined for each in metadata.values()):
            self._connectors.pop().connector_scheduler.client.close()

    @override
    def has_connector_metadata(self) -> bool:
        """False, so that attention layers skip the per-layer hooks, which no graph can hold."""
        return False

    @override
    def build_connector_worker_meta(self) -> _Reports | None:
        stock = super().build_connector_worker_meta()
        return stock and _Reports(stock.metadata)


# `MultiConnector` looks up each inner connector's statistics class by the connector's name.
for _inner in (AscendStoreConnector, MooncakeConnectorV1):
    KVConnectorFactory.register_connector(_inner.__name__, _inner.__module__, _inner.__name__)
