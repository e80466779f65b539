"""The start-up log's summary of what a server runs, and of the settings that it ignores."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from vllm.distributed.kv_transfer import get_kv_transfer_group, has_kv_transfer_group
from vllm.logger import init_logger

from vllm_ascend_mtp.config.caches import has_int8_indexers, has_int8_latents
from vllm_ascend_mtp.config.forms import withdrawn
from vllm_ascend_mtp.config.model_traits import splits_tokens_for_experts
from vllm_ascend_mtp.config.outcomes import recorded
from vllm_ascend_mtp.config.pool import hands_over, has_pool

if TYPE_CHECKING:
    from vllm.config import VllmConfig

    from vllm_ascend_mtp.step.pipeline import Pipeline

logger = init_logger("vllm.ascend_mtp")

_LABELS = {"honoured": "costly", "built in": "built in", "ignored": "ignored"}


def log_summary(pipeline: Pipeline, cpus: str) -> None:
    """Only the first worker on each machine logs it."""
    config = pipeline.context.config
    parallel = config.parallel_config
    if parallel.rank % parallel.local_world_size or parallel.data_parallel_rank_local:
        return
    rows = [*_what_runs(config, pipeline), ("CPUs", cpus)]
    for outcome, label in _LABELS.items():
        entries = [entry for entry in recorded(config) if entry.outcome == outcome]
        rows += [(label, f"{entry.name} in {entry.place}. {entry.text}") for entry in entries]
    if all(label != "ignored" for label, _ in rows):
        rows.append(("ignored", "nothing"))
    logger.info("This server runs:\n%s", "\n".join(f"  {name:<12}{text}" for name, text in rows))


def _what_runs(config: VllmConfig, pipeline: Pipeline) -> Iterator[tuple[str, str]]:
    model, parallel, graphs = config.model_config, config.parallel_config, pipeline.stages.graphs
    floats = str(model.dtype).removeprefix("torch.")
    weights = "ModelSlim's quantization" if config.quant_config else floats
    yield "model", f"{model.architecture}, in {weights}"
    layout = {
        f"DP {parallel.data_parallel_size}": True,
        f"TP {parallel.tensor_parallel_size}": True,
        f"PP {parallel.pipeline_parallel_size}": parallel.pipeline_parallel_size > 1,
        f"PCP {parallel.prefill_context_parallel_size}": parallel.prefill_context_parallel_size > 1,
        f"DCP {parallel.decode_context_parallel_size}": parallel.decode_context_parallel_size > 1,
        "EP": parallel.enable_expert_parallel,
        "sequence-parallel experts": splits_tokens_for_experts(config),
        "expert balance": parallel.enable_eplb,
    }
    yield "layout", ", ".join(name for name, in_use in layout.items() if in_use)
    steps = f"{graphs.mode} graphs of up to {pipeline.sizes[-1]} rows, and larger ones eagerly"
    yield "steps", steps if len(graphs) else "all eagerly"
    if (drafting := config.speculative_config) is None:
        yield "drafts", "none"
    else:
        where = "in the graphs" if len(graphs) and not drafting.enforce_eager else "eagerly"
        method = drafting.custom_method or drafting.method
        yield "drafts", f"{drafting.num_speculative_tokens} by {method}, {where}"
    cache = "int8" if has_int8_latents(config) else floats
    yield "cache", cache + ", with the indexer's in int8" * has_int8_indexers(config)
    if (interval := config.scheduler_config.prefill_schedule_interval) > 1:
        yield "prefills", f"in one step of {interval}, while other requests decode"
    if hands_over(config):
        yield "transfer", f"over Mooncake, as {config.kv_transfer_config.kv_role}"
    if has_pool(config) and has_kv_transfer_group():
        fault = get_kv_transfer_group().fault
        yield "pool", f"not joined: {fault}" if fault else "joined"
    if withdrawn:
        yield "plain forms", ", ".join(withdrawn)
