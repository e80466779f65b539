"""Runs the largest steps, once to measure their memory and again before the server is ready.

HCCL sets a communicator up at its first use, and grows it with its messages. If that happened while
serving, one rank would stall and the others would time out.
"""

import torch
from vllm.distributed import get_dcp_group, get_pcp_group, get_pp_group
from vllm.sampling_params import SamplingParams
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.worker.gpu.sample.prompt_logprob import CHUNK_SIZE as PROMPT_LOGPROB_ROWS

from vllm_ascend_mtp.attention.budget import Budget
from vllm_ascend_mtp.attention.builder import cache_shard
from vllm_ascend_mtp.attention.paged import warm_up_shards
from vllm_ascend_mtp.attention.sparse_prefill import SparsePlanner
from vllm_ascend_mtp.config.model_traits import is_sparse
from vllm_ascend_mtp.moe.layer import AscendMoERunner
from vllm_ascend_mtp.step.batch import Batch
from vllm_ascend_mtp.step.packed import Packed
from vllm_ascend_mtp.step.pipeline import Pipeline, Step
from vllm_ascend_mtp.step.target import EagerWork


def run_largest_prefill(pipeline: Pipeline, tokens: int) -> torch.Tensor:
    """The most rows, and `tokens` packed ones. Returns the states of the requests' last rows."""
    states = pipeline.context.states
    requests = min(states.max_num_reqs, tokens)
    batch = Batch.blank(requests, min(tokens // requests, states.max_model_len - 1))
    step = Step(
        batch, pipeline.sizes[-1], pipeline.context.width, EagerWork(Packed(batch, at_least=tokens))
    )
    pipeline.run_target(step)
    return pipeline.live_rows(step).hidden_states


def run_costliest_sampling(pipeline: Pipeline) -> None:
    """With every logits processor, and logprobs."""
    context = pipeline.context
    batch = Batch.blank(min(context.states.max_num_reqs, pipeline.sizes[-1]))
    for index in batch.indices.tolist():
        context.sampler.add_request(index, SamplingParams.for_sampler_warmup())
    context.sampler.upload()
    step = Step(batch, pipeline.sizes[-1], pipeline.context.width)
    pipeline.run_target(step)
    pipeline.sample_and_draft(step, grammar=None)


def warm_up(pipeline: Pipeline, cache: KVCacheConfig, capture: bool) -> None:
    context = pipeline.context
    tokens = context.states.max_num_batched_tokens
    run_largest_prefill(pipeline, tokens)
    tokens += pipeline.sizes[-1] * context.width
    if get_pp_group().is_last_rank:
        warm_up_logits(pipeline)
    for layer in context.model.modules():
        if isinstance(layer, AscendMoERunner):
            layer.warm_up(tokens)
            break
    get_pcp_group().all_gather(_hidden_states(pipeline, tokens), dim=0)
    if is_sparse(context.config.model_config):
        SparsePlanner(context.config, cache_shard(context.config)).warm_up(context.device)
    elif (dcp := get_dcp_group()).world_size > 1:
        specs = cache.kv_cache_groups[0].kv_cache_specs.values()
        # One layer's entry: K and V in one page, or MLA's two caches with a page size each.
        entry_bytes = sum({spec.page_size_bytes // spec.block_size for spec in specs})
        share = Budget.of(context.config).context_tokens // dcp.world_size
        dcp.all_gather(torch.zeros(share, entry_bytes, dtype=torch.int8, device=context.device), 0)
        warm_up_shards(context.config, context.device)
    for size in reversed(pipeline.sizes):  # The smaller graphs then fit in the largest one's pool.
        pipeline.run_padding(size, capture)


def warm_up_logits(pipeline: Pipeline) -> None:
    states = pipeline.context.states
    tokens = states.max_num_batched_tokens
    pipeline.context.model.compute_logits(
        _hidden_states(pipeline, min(PROMPT_LOGPROB_ROWS, tokens))
    )


def _hidden_states(pipeline: Pipeline, tokens: int) -> torch.Tensor:
    model = pipeline.context.config.model_config
    shape = tokens, model.get_hidden_size()
    return torch.zeros(shape, dtype=model.dtype, device=pipeline.context.device)
