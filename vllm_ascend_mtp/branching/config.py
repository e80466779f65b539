"""Which models fork, and what that changes in the engine's config."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from vllm_ascend_mtp.branching.family import Markers
from vllm_ascend_mtp.config.refusals import refuse
from vllm_ascend_mtp.config.settings import Settings

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig

_SCHEDULERS = "vllm_ascend_mtp.branching.scheduler"
# About twenty of HPD-Parsing's largest pages, in 256 MiB.
_HELD_IMAGE_TOKENS = 131_072


def markers_of(model: ModelConfig) -> Markers | None:
    ids: dict[str, Any] = {
        name: getattr(model.hf_config, name, None) for name in ("fork_token_id", "child_token_id")
    }
    if None in ids.values():
        return None
    size = model.get_vocab_size()
    for name, token in ids.items():
        if type(token) is not int or not 0 <= token < size:
            refuse(f"{name} is {token!r}", f"Give it in config.json as a token id below {size}")
    if len(set(ids.values())) == 1:
        refuse("fork_token_id and child_token_id are one token", "Correct them in config.json")
    return Markers(*ids.values())


def configure_branching(config: VllmConfig) -> None:
    model, scheduler = config.model_config, config.scheduler_config
    if model is None or markers_of(model) is None:
        return
    if str(scheduler.scheduler_cls).startswith(_SCHEDULERS):  # vLLM checks a copied config anew.
        return
    if config.kv_transfer_config is not None:
        refuse(
            "forked decoding is not supported with a KV connector",
            "Remove --kv-transfer-config, or turn forking off with "
            "--hf-overrides '{\"fork_token_id\": null}'",
        )
    if scheduler.scheduler_cls is not None:
        refuse("a model that forks brings its own scheduler", "Remove --scheduler-cls")
    kind = "Async" if scheduler.async_scheduling else ""
    scheduler.scheduler_cls = f"{_SCHEDULERS}.{kind}ForkScheduler"
    _make_room_for_images(config)
    _add_overflow_slots(config)


def _make_room_for_images(config: VllmConfig) -> None:
    """vLLM's default holds one step's images, so one family would keep out all the others."""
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
            f"a child overflow of {overflow} makes {scheduler.max_num_seqs} sequence slots, and a "
            f"step takes only {scheduler.max_num_batched_tokens} tokens",
            "Lower the overflow, or raise --max-num-batched-tokens",
        )
