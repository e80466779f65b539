"""What the plugin adds to the messages of vLLM's Mooncake connector."""

import hashlib
from collections import ChainMap
from dataclasses import dataclass, field, fields
from typing import Any

import torch
from typing_extensions import override
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group, get_tp_group
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorWorkerMetadata
from vllm.distributed.kv_transfer.kv_connector.v1.mooncake.mooncake_connector import (
    MooncakeConnectorMetadata,
    MooncakeXferMetadata,
)
from vllm.model_executor.models.utils import extract_layer_index

from vllm_ascend_mtp.attention.mla_cache import CacheLayer
from vllm_ascend_mtp.config.caches import has_int8_indexers, has_int8_latents
from vllm_ascend_mtp.transfer.mapping import Layout

VERSION = 2
"""The latest protocol version. It adds pipeline stages to a layout."""
PLAIN_VERSION = 1
"""Sent when P has no pipeline, so that older peers work. Version 0 only lacks the version field."""
_SAMPLED_WEIGHTS = 16


def require_known(version: int, sender: str) -> None:
    if not 0 <= version <= VERSION:
        raise ValueError(
            f"the {sender} server's messages have version {version}, but its peer supports only "
            f"versions up to {VERSION}. Run the same release of vllm-ascend-mtp on both"
        )


def version_for(prefill: Layout) -> int:
    return VERSION if any(holding.stage for holding in prefill) else PLAIN_VERSION


def require_able(decode_version: int, prefill: Layout) -> None:
    """Refuse a D that is too old for a pipeline, since it would mistake stages for replicas."""
    require_known(decode_version, "decode")
    if max(decode_version, PLAIN_VERSION) < version_for(prefill):
        raise ValueError(
            f"the decode server's messages have version {decode_version}, which cannot pull from "
            "a pipeline. Run the same release of vllm-ascend-mtp on both"
        )


@dataclass(frozen=True)
class Identity:
    """What P and D must share for one's cache to be of use to the other."""

    dtype: str
    """It also names the int8 caches, so that a peer of version 0 detects a mismatch in them."""
    block_size: int
    model: str
    version: int = field(default=0, compare=False)

    @classmethod
    def of(cls, config: VllmConfig, model: torch.nn.Module) -> "Identity":
        """Identify the model by its RoPE settings and a sample of its weights, since paths differ.

        The sample is the start of each weight's first row, which is on TP rank 0 however the weight
        is sharded. Experts are left out, because they move between ranks.
        """
        described = config.model_config
        rope = getattr(described.hf_text_config, "rope_parameters", None) or {}
        samples = {
            name: _sample(weight).tolist()
            for name, weight in model.named_parameters()
            if name.endswith(".weight") and ".experts." not in name
        }
        values = [value for _, sample in _of_all_stages(samples) for value in sample]
        facts = described.architectures, sorted(rope.items()), values
        digest = hashlib.sha256(repr(facts).encode()).hexdigest()[:12]
        return cls(
            str(described.dtype).removeprefix("torch.") + _int8_caches(config),
            config.cache_config.block_size,
            get_tp_group().broadcast_object(f"{described.architectures[0]} {digest}"),
            PLAIN_VERSION,
        )

    def require_of_decoder(self, theirs: "Identity") -> None:
        require_known(theirs.version, "decode")
        for name in (each.name for each in fields(self) if each.compare):
            if getattr(self, name) != getattr(theirs, name):
                raise ValueError(
                    f"the {name.replace('_', ' ')} is {getattr(self, name)} on the prefill server "
                    f"and {getattr(theirs, name)} on the decode server, and they must be the same"
                )


def _int8_caches(config: VllmConfig) -> str:
    """Describe the int8 caches: their kinds, and a digest of their target layers and scales."""
    flags = {"latent": has_int8_latents(config), "indexer": has_int8_indexers(config)}
    if not any(flags.values()):
        return ""
    depth = config.model_config.hf_text_config.num_hidden_layers
    scales = {
        name: layer.scale
        for name, layer in config.compilation_config.static_forward_context.items()
        if isinstance(layer, CacheLayer) and layer.dtype and extract_layer_index(name) < depth
    }
    layers = _of_all_stages(scales)
    kinds = " and ".join(kind for kind, is_int8 in flags.items() if is_int8)
    return f" with int8 {kinds} caches {hashlib.sha256(repr(layers).encode()).hexdigest()[:8]}"


def _of_all_stages(by_name: dict[str, Any]) -> list[tuple[str, Any]]:
    """Gather from all stages, sorted so that the result does not depend on the partition."""
    stages = get_pp_group()
    parts: list = [None] * stages.world_size
    torch.distributed.all_gather_object(parts, by_name, stages.cpu_group)
    return sorted(ChainMap(*parts).items())


def _sample(weight: torch.Tensor) -> torch.Tensor:
    """The first row's start, in the checkpoint's order even if the layer keeps another."""
    row = weight[(0,) * (weight.ndim - 1)]
    if (order := getattr(weight, "stored_order", None)) is not None:
        row = row[: len(order)].float().index_select(0, order.to(row.device))
    return row[:_SAMPLED_WEIGHTS].float()


@dataclass(frozen=True)
class Prompt:
    digest: bytes
    first_missing_block: int = 0
    blocks: int = 0
    prefilled: bool = False
    """P has already answered the router, so a prompt that P does not hold will never arrive."""
    abandoned: bool = False
    """D's request has failed, so P frees all its prompts. An older P frees only this one."""


def engine_at(address: str, engine_id: str) -> str:
    """D's name for an engine of P."""
    return f"{engine_id} at {address}"


def transfer_of(key: str) -> str:
    """A hand-over's key is its request's `transfer_id`, then its prompt's and choice's numbers."""
    return key.rsplit("/", 2)[0]


class StepOrders(MooncakeConnectorMetadata):
    """The connector metadata that a scheduler sends to its workers."""

    def __init__(self, stock: MooncakeConnectorMetadata, prompts: dict[str, Prompt]) -> None:
        self.__dict__.update(vars(stock))
        self.prompts = prompts
        self.released: set[str] = set()
        """On P, the `transfer_id`s for which no more prompts will come."""
        self.abandoned = MooncakeConnectorMetadata()
        """On D, a pull of no blocks for each request that has ended before its cache came."""


@dataclass
class Failures(KVConnectorWorkerMetadata):
    """From D's workers to their scheduler: why each pull failed."""

    reasons: dict[str, str] = field(default_factory=dict)

    @override
    def aggregate(self, other: "Failures") -> "Failures":
        return Failures(other.reasons | self.reasons)


@dataclass(frozen=True)
class Directory:
    """The answer of P's bootstrap server to `GET /directory`."""

    layout: Layout
    workers: dict[str, list[str]]
    """Each engine's addresses, by rank."""
    version: int = 0


class Pull(MooncakeXferMetadata, kw_only=True):  # type: ignore[call-arg]
    """A request for blocks, which a rank of D sends to a rank of P."""

    identity: Identity
    layout: Layout
    prompts: dict[str, Prompt]
    version: int = 0
