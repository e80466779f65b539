"""Tensor forms of the Triton kernels that vLLM's Model Runner V2 launches.

None of them waits for the device or loops over requests. Most replace the Python function
around a kernel, and keep its parameter names because callers pass keywords. Where the launch
sits in a method, they replace the kernel and take its arguments in order.
"""

from collections.abc import Callable
from typing import Any

from vllm_ascend_mtp.compat import (
    buffer_utils,
    cp_utils,
    input_batch,
    prompt_logprob,
    rejection_sampler,
    speculator,
)
from vllm_ascend_mtp.sampling import (
    bad_words,
    draw,
    logit_bias,
    logits,
    logprob,
    min_p,
    penalties,
    structured_outputs,
    thinking_budget,
    topk_topp,
)

_RUNNER = "vllm.v1.worker.gpu"
_SAMPLE = f"{_RUNNER}.sample"
_SPEC = f"{_RUNNER}.spec_decode"
_DRAFTER = f"{_SPEC}.target_dependent_ar.speculator"

# For `vllm.triton_utils.dispatcher.register_kernels`.
OVERRIDES: dict[str, Callable[..., Any]] = {
    "vllm.v1.sample.ops.topk_topp_sampler.apply_top_k_top_p": topk_topp.apply_top_k_top_p,
    f"{_RUNNER}.buffer_utils._apply_write_kernel": buffer_utils.apply_write,
    f"{_RUNNER}.cp_utils.prepare_dcp_local_seq_lens": cp_utils.prepare_dcp_local_seq_lens,
    f"{_RUNNER}.input_batch.prepare_prefill_inputs": input_batch.prepare_prefill_inputs,
    f"{_RUNNER}.input_batch.prepare_pos_seq_lens": input_batch.prepare_pos_seq_lens,
    f"{_RUNNER}.input_batch.combine_sampled_and_draft_tokens": (
        input_batch.combine_sampled_and_draft_tokens
    ),
    f"{_RUNNER}.input_batch.get_num_sampled_and_rejected": input_batch.get_num_sampled_and_rejected,
    f"{_RUNNER}.input_batch.post_update": input_batch.post_update,
    f"{_RUNNER}.input_batch.post_update_num_computed_tokens": (
        input_batch.post_update_num_computed_tokens
    ),
    f"{_RUNNER}.input_batch.expand_idx_mapping": input_batch.expand_idx_mapping,
    f"{_RUNNER}.metrics.logits.get_num_nans": logits.get_num_nans,
    f"{_RUNNER}.structured_outputs._apply_grammar_bitmask_kernel": (
        structured_outputs.apply_grammar_bitmask
    ),
    f"{_SAMPLE}.bad_words.apply_bad_words": bad_words.apply_bad_words,
    f"{_SAMPLE}.gumbel.apply_temperature": draw.apply_temperature,
    f"{_SAMPLE}.gumbel.gumbel_sample": draw.gumbel_sample,
    f"{_SAMPLE}.logit_bias.apply_logit_bias": logit_bias.apply_logit_bias,
    f"{_SAMPLE}.logprob.compute_token_logprobs": logprob.compute_token_logprobs,
    f"{_SAMPLE}.logprob.compute_topk_scores": logprob.compute_topk_scores,
    f"{_SAMPLE}.min_p.apply_min_p": min_p.apply_min_p,
    f"{_SAMPLE}.penalties.apply_penalties": penalties.apply_penalties,
    f"{_SAMPLE}.penalties.bincount": penalties.bincount,
    f"{_SAMPLE}.prompt_logprob.get_prompt_logprobs_token_ids": (
        prompt_logprob.get_prompt_logprobs_token_ids
    ),
    f"{_SAMPLE}.thinking_budget.ThinkingBudgetState": thinking_budget.TensorThinkingBudgetState,
    f"{_SPEC}.rejection_sampler._flatten_sampled_kernel": rejection_sampler.flatten_sampled,
    f"{_SPEC}.rejection_sampler.gather_draft_sampled": rejection_sampler.gather_draft_sampled,
    f"{_SPEC}.rejection_sampler_utils.rejection_sample": rejection_sampler.rejection_sample,
    f"{_DRAFTER}.prepare_prefill_inputs": speculator.prepare_prefill_inputs,
    f"{_DRAFTER}._prepare_decode_inputs_kernel": speculator.prepare_decode_inputs,
    f"{_DRAFTER}.update_draft_inputs": speculator.update_draft_inputs,
}
