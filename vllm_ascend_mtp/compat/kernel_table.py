"""PyTorch replacements for the Triton kernels that vLLM's Model Runner V2 launches.

None of them waits for the device or loops over requests. Most replace the Python function around a
kernel, and keep its parameter names because callers pass keywords. Where a method launches the
kernel directly, they replace the kernel and take its arguments in order.
"""

from collections.abc import Callable
from typing import Any

from vllm_ascend_mtp.compat import block_copy, prompt_logprob
from vllm_ascend_mtp.sampling import (
    bad_words,
    logit_bias,
    logprob,
    penalties,
    structured_outputs,
    thinking_budget,
)

_RUNNER = "vllm.v1.worker.gpu"
_SAMPLE = f"{_RUNNER}.sample"

# For `vllm.triton_utils.dispatcher.register_kernels`.
OVERRIDES: dict[str, Callable[..., Any]] = {
    "vllm.v1.worker.utils.copy_kv_cache_blocks_inplace": block_copy.copy_kv_cache_blocks_inplace,
    f"{_RUNNER}.structured_outputs._apply_grammar_bitmask_kernel": (
        structured_outputs.apply_grammar_bitmask
    ),
    f"{_SAMPLE}.bad_words.apply_bad_words": bad_words.apply_bad_words,
    f"{_SAMPLE}.logit_bias.apply_logit_bias": logit_bias.apply_logit_bias,
    f"{_SAMPLE}.logprob.compute_token_logprobs": logprob.compute_token_logprobs,
    f"{_SAMPLE}.logprob.compute_topk_scores": logprob.compute_topk_scores,
    f"{_SAMPLE}.penalties.apply_penalties": penalties.apply_penalties,
    f"{_SAMPLE}.penalties.bincount": penalties.bincount,
    f"{_SAMPLE}.prompt_logprob.get_prompt_logprobs_token_ids": (
        prompt_logprob.get_prompt_logprobs_token_ids
    ),
    f"{_SAMPLE}.thinking_budget.ThinkingBudgetState": thinking_budget.TensorThinkingBudgetState,
}
