"""Runs, before the server reports ready, the largest collectives of a step with prefills.

HCCL sets a communicator up at its first use and grows it with its messages. In mid-service that
stalls one rank while the others time out.
"""

import torch
from vllm.distributed import get_dcp_group, get_pcp_group
from vllm.v1.worker.gpu.sample.prompt_logprob import CHUNK_SIZE as PROMPT_LOGPROB_ROWS

from vllm_ascend_mtp.attention.builder import context_workspace
from vllm_ascend_mtp.moe.layer import AscendMoERunner
from vllm_ascend_mtp.worker.runner import AscendRunner


def warm_up_prefill(runner: AscendRunner) -> None:
    tokens = runner.max_num_tokens
    runner._dummy_run(tokens)
    warm_up_logits(runner)
    for layer in runner.model.modules():
        if isinstance(layer, AscendMoERunner):
            layer.warm_up_dispatch(tokens)
            break
    get_pcp_group().all_gather(_hidden_states(runner, tokens), dim=0)
    if (dcp := get_dcp_group()).world_size > 1:
        group = runner.kv_cache_config.kv_cache_groups[0]
        # One layer's entry: K and V in one page, or MLA's two caches with a page size each.
        entry_bytes = sum(
            {spec.page_size_bytes // spec.block_size for spec in group.kv_cache_specs.values()}
        )
        share = context_workspace(runner.vllm_config) // dcp.world_size
        dcp.all_gather(torch.zeros(share, entry_bytes, dtype=torch.int8, device=runner.device), 0)


def warm_up_logits(runner: AscendRunner) -> None:
    verify_rows = runner.max_num_reqs * runner.decode_query_len
    rows = max(verify_rows, min(PROMPT_LOGPROB_ROWS, runner.max_num_tokens))
    runner.model.compute_logits(_hidden_states(runner, rows))


def _hidden_states(runner: AscendRunner, tokens: int) -> torch.Tensor:
    width = runner.model_config.get_hidden_size()
    return torch.zeros(tokens, width, dtype=runner.dtype, device=runner.device)
