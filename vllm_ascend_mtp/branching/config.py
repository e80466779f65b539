"""Which servers fork, and what that changes in the engine's config."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm_ascend_mtp.config.fork_markers import markers_of
from vllm_ascend_mtp.config.pool import hands_over
from vllm_ascend_mtp.config.refusals import refuse
from vllm_ascend_mtp.config.settings import Settings

if TYPE_CHECKING:
    from vllm.config import VllmConfig

# About twenty of HPD-Parsing's largest pages, in 256 MiB.
_HELD_IMAGE_TOKENS = 131_072


def forks(config: VllmConfig) -> bool:
    """A prefill server never forks, because the decode server samples the first token again."""
    if config.model_config is None or markers_of(config.model_config) is None:
        return False
    return not (hands_over(config) and config.kv_transfer_config.is_kv_producer)


def configure_branching(config: VllmConfig) -> None:
    # vLLM runs this again on each copy of the config, and the copies share a scheduler config.
    if not forks(config) or getattr(config.scheduler_config, "_is_sized_for_forks", False):
        return
    config.scheduler_config._is_sized_for_forks = True
    _make_room_for_images(config)
    _add_overflow_slots(config)


def _make_room_for_images(config: VllmConfig) -> None:
    """A family keeps its images until it ends, and vLLM's default holds only one step's images."""
    model, scheduler = config.model_config, config.scheduler_config
    is_default = scheduler.encoder_cache_size == scheduler.max_num_batched_tokens
    if model.is_multimodal_model and is_default:
        wanted = min(scheduler.max_num_seqs * model.max_model_len, _HELD_IMAGE_TOKENS)
        scheduler.encoder_cache_size = max(scheduler.encoder_cache_size, wanted)


def _add_overflow_slots(config: VllmConfig) -> None:
    """The worker sizes its batch and its graphs by `max_num_seqs`."""
    scheduler, overflow = config.scheduler_config, Settings.of(config).forking.child_overflow
    scheduler.max_num_seqs += overflow
    if scheduler.max_num_active_seqs is not None:
        scheduler.max_num_active_seqs += overflow
    if scheduler.max_num_seqs > scheduler.max_num_batched_tokens:
        refuse(
            f"a child overflow of {overflow} raises max_num_seqs to {scheduler.max_num_seqs}, "
            f"which exceeds max_num_batched_tokens ({scheduler.max_num_batched_tokens})",
            "Lower the overflow, or raise --max-num-batched-tokens",
        )
