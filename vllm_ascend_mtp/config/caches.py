"""Decides which KV caches are int8.

vllm-ascend's keys are translated to vLLM's flags here, and later code reads only the flags.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from vllm.logger import init_logger

from vllm_ascend_mtp.config.model_traits import is_sparse, steps_in_flight
from vllm_ascend_mtp.config.refusals import refuse
from vllm_ascend_mtp.config.settings import Settings

if TYPE_CHECKING:
    from vllm.config import VllmConfig

logger = init_logger("vllm.ascend_mtp")

INT8 = "int8"
INT8_BLOCK_SIZE = 128
MOST_INT8_QUERIES = 16
"""The most query tokens per request that attention over dense MLA's int8 cache accepts."""
_MOST_INT8_SELECTED = 2048
_LATENT_FLAG, _INDEXER_FLAG = "--kv-cache-dtype", "--attention-config.indexer_kv_dtype"


def register_int8() -> None:
    """Makes `--kv-cache-dtype int8` a value that vLLM knows."""
    from vllm.config.cache import is_known_kv_cache_dtype, register_kv_cache_dtype
    from vllm.v1.kv_cache_interface import KVQuantMode

    class Int8:
        name = INT8

        def torch_dtype(self) -> torch.dtype:
            return torch.int8

        def quant_mode(self) -> KVQuantMode:
            return KVQuantMode.CUSTOM

    if not is_known_kv_cache_dtype(INT8):
        register_kv_cache_dtype(INT8)(Int8)


def has_int8_latents(config: VllmConfig) -> bool:
    return config.cache_config.cache_dtype == INT8


def has_int8_indexers(config: VllmConfig) -> bool:
    return config.attention_config.indexer_kv_dtype == INT8


def is_int8_indexer(config: VllmConfig, attention: str) -> bool:
    """Whether this layer's indexer is int8. If the checkpoint marks any, only those are."""
    marked = getattr(_description(config), "int8_indexers", None)
    return has_int8_indexers(config) and (not marked or attention in marked)


def is_scaled_latent(config: VllmConfig, attention: str) -> bool:
    """Whether this dense MLA layer's cache is int8. With dummy weights, every layer has a scale."""
    scaled = getattr(_description(config), "scaled_caches", None)
    return has_int8_latents(config) and (not scaled or attention in scaled)


def int8_head_folds(width: int, heads: int) -> int:
    """How many queries each token becomes, so that dense int8 attention can mask more keys."""
    return 1 << (min(MOST_INT8_QUERIES // width, heads).bit_length() - 1)


def most_int8_steps(drafts: int, heads: int) -> int:
    """The most steps in flight whose drafts all fit under that mask."""
    return (1 + drafts) * int8_head_folds(1 + drafts, heads) // drafts


def configure_caches(config: VllmConfig) -> None:
    if (model := config.model_config) is None:
        return
    cache, attention = config.cache_config, config.attention_config
    if cache.cache_dtype not in ("auto", INT8):
        refuse(
            f"a {cache.cache_dtype} cache is not supported", f"Remove {_LATENT_FLAG}, or use int8"
        )
    if attention.indexer_kv_dtype not in ("auto", "bf16", INT8):
        refuse(
            f"a {attention.indexer_kv_dtype} indexer cache is not supported",
            f"Remove {_INDEXER_FLAG}, or use int8",
        )
    settings = Settings.of(config)
    if cache.kv_cache_dtype_skip_layers and (
        has_int8_latents(config) or settings.enable_sparse_sfa_c8
    ):
        refuse(
            "layers cannot be exempted from the int8 cache by a flag",
            "Remove --kv-cache-dtype-skip-layers",
        )
    if is_sparse(model):
        if settings.enable_sparse_sfa_c8:
            cache.cache_dtype = INT8
        if settings.enable_sparse_li_c8:
            attention.indexer_kv_dtype = INT8
        if has_int8_indexers(config) and model.hf_text_config.index_topk > _MOST_INT8_SELECTED:
            refuse(
                f"the int8 indexer selects at most {_MOST_INT8_SELECTED} entries",
                f"Remove {_INDEXER_FLAG} and enable_sparse_li_c8",
            )
        return
    if settings.enable_sparse_sfa_c8 or settings.enable_sparse_li_c8:
        logger.warning_once("The enable_sparse_*_c8 keys change nothing: this model is not sparse.")
    if has_int8_indexers(config):
        refuse("this model has no indexer", f"Remove {_INDEXER_FLAG}")
    if has_int8_latents(config):
        _check_dense(config)


def _check_dense(config: VllmConfig) -> None:
    model, parallel = config.model_config, config.parallel_config
    drafts, heads = config.num_speculative_tokens, model.get_num_attention_heads(parallel)
    has_scales = getattr(_description(config), "scaled_caches", None)
    most_drafts = MOST_INT8_QUERIES // 2 - 1
    schedule = getattr(config.speculative_config, "num_speculative_tokens_per_batch_size", None)
    for unfit, need in (
        (not model.use_mla, "a model with latent attention"),
        (
            not has_scales and config.load_config.load_format != "dummy",
            "a ModelSlim checkpoint with fa_k.scale (FAKQuant), unless the model is sparse",
        ),
        (model.dtype != torch.bfloat16, "a model in bfloat16"),
        (config.cache_config.block_size != INT8_BLOCK_SIZE, f"--block-size {INT8_BLOCK_SIZE}"),
        (parallel.decode_context_parallel_size > 1, "a server without DCP"),
        (drafts > most_drafts, f"at most {most_drafts} draft tokens"),
        (bool(schedule), "a server without num_speculative_tokens_per_batch_size"),
        (heads < 2, "at least two heads on each TP rank"),
    ):
        if unfit:
            refuse(f"an int8 cache needs {need}", f"Change that, or remove {_LATENT_FLAG}")
    if drafts and steps_in_flight(config) > (most := most_int8_steps(drafts, heads)):
        refuse(
            f"an int8 cache needs --async-scheduling-depth {most} or less at K = {drafts}",
            f"Change that, or remove {_LATENT_FLAG}",
        )


def _description(config: VllmConfig) -> Any:
    return getattr(config.quant_config, "description", None)
