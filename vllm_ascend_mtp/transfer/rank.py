"""What the workers of P and of D have in common."""

import ipaddress
import operator
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch
from typing_extensions import override
from vllm.config import VllmConfig
from vllm.distributed import get_dcp_group, get_pcp_group, get_pp_group, get_tp_group
from vllm.distributed.kv_transfer.kv_connector.v1.mooncake.mooncake_connector import (
    MooncakeConnectorWorker,
)
from vllm.utils.network_utils import get_ip
from vllm.v1.kv_cache_interface import KVCacheConfig

from vllm_ascend_mtp.config.variables import extend_transfer_timeout
from vllm_ascend_mtp.transfer.mapping import Holding, Layout
from vllm_ascend_mtp.transfer.messages import Identity

DEVICE_PAGE = 2 << 20
# By default Mooncake's TCP transport opens a connection for each span, and fails a long list.
_TCP_DEFAULTS = {
    "MC_TCP_ENABLE_CONNECTION_POOL": "1",
    "MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": "65535",
}


class TransferRank(MooncakeConnectorWorker):
    identity: Identity
    """Set by the model runner, once it has loaded the model."""

    def __init__(
        self, vllm_config: VllmConfig, engine_id: str, kv_cache_config: KVCacheConfig
    ) -> None:
        with opening_mooncake(get_ip()):
            super().__init__(vllm_config, engine_id, kv_cache_config)
        self.layout: Layout = tuple(gather_from_engine(_own_holding(vllm_config)))
        # vLLM would number an engine's workers by TP rank and stage, and leave PCP out.
        self.tp_rank, self.pp_rank = engine_rank(), 0

    @override
    def _memory_regions(self, base_addrs: list[int], lengths: list[int]) -> list:
        """Over HCCS a region must start on one of the device's pages, and a tensor need not."""
        ends = [address + length for address, length in zip(base_addrs, lengths, strict=True)]
        starts = [address - address % DEVICE_PAGE for address in base_addrs]
        return super()._memory_regions(starts, list(map(operator.sub, ends, starts)))

    @property
    def regions(self) -> list[tuple[str, int]]:
        """Each contiguous run of blocks, by layer name and part: GQA has keys and values."""
        return name_regions(self.registered_layer_names)


@contextmanager
def opening_mooncake(host: str) -> Iterator[None]:
    for name, value in _TCP_DEFAULTS.items():
        os.environ.setdefault(name, value)
    extend_transfer_timeout()
    listening = _wildcard_listeners()
    yield
    if _is_loopback(host):
        # Mooncake listens on every interface, whichever address it is given.
        for descriptor in _wildcard_listeners() - listening:
            with socket.socket(fileno=os.dup(descriptor)) as listener:
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")


def name_regions(layer_names: list[str]) -> list[tuple[str, int]]:
    return [(name, layer_names[:index].count(name)) for index, name in enumerate(layer_names)]


def engine_rank() -> int:
    tp, pcp = get_tp_group(), get_pcp_group()
    replica = get_pp_group().rank_in_group * pcp.world_size + pcp.rank_in_group
    return replica * tp.world_size + tp.rank_in_group


def gather_from_engine(value: object) -> list:
    """Every rank's value, in the order of `engine_rank`."""
    values = [value]
    for group in (get_tp_group(), get_pcp_group(), get_pp_group()):
        parts: list = [None] * group.world_size
        torch.distributed.all_gather_object(parts, values, group=group.cpu_group)
        values = [each for part in parts for each in part]
    return values


def bootstrap_port(config: VllmConfig) -> int:
    """DP ranks that are servers of their own may share a host and a `kv_port`."""
    parallel = config.parallel_config
    offset = parallel.data_parallel_index if parallel.data_parallel_external_lb else 0
    return config.kv_transfer_config.kv_port + offset


def _own_holding(config: VllmConfig) -> Holding:
    model, tp, dcp = config.model_config, get_tp_group(), get_dcp_group()
    heads = 1 if model.use_mla else model.get_total_num_kv_heads()
    return Holding(
        first_head=tp.rank_in_group * heads // tp.world_size,
        heads=max(1, heads // tp.world_size),
        dcp_size=dcp.world_size,
        dcp_rank=dcp.rank_in_group,
        stage=get_pp_group().rank_in_group,
    )


def _is_loopback(host: str) -> bool:
    return ipaddress.ip_address(socket.getaddrinfo(host, None)[0][4][0]).is_loopback


def _wildcard_listeners() -> set[int]:
    return {
        each.fd
        for each in psutil.Process().net_connections("tcp")
        if each.status == psutil.CONN_LISTEN and ipaddress.ip_address(each.laddr.ip).is_unspecified
    }
